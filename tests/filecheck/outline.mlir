// RUN: ir-opt %s -p outline --check | filecheck %s
// RUN: ir-opt %s -p outline,fuse,lower --check | filecheck %s --check-prefix=LOWERED

!t = !torch.tensor<[4], f32, "cpu">

// Equal stretches share a function. A static scalar is written again, and never passed.
// CHECK-LABEL: @main
// CHECK-NEXT: %[[A:.*]] = func.call @layer(%x, %w)
// CHECK-NEXT: %[[B:.*]] = func.call @layer(%[[A]], %v)
// CHECK-NEXT: %[[C:.*]] = func.call @head(%[[B]])
// CHECK-LABEL: func.func @layer
// CHECK-NEXT: torch.constant(2.0)
// CHECK-NEXT: prim.mul
// CHECK-NEXT: prim.tanh
// CHECK-NEXT: prim.mul
// CHECK-NOT: @layer
// CHECK: func.func @head

// LOWERED-LABEL: func.func @layer
// LOWERED-NEXT: fusion.launch
// LOWERED-NEXT: func.return
func.func @main(%x: !t, %w: !t, %v: !t) -> !t {
  %two = torch.constant(2.0) : !torch.scalar<f64, static>
  %0 = prim.mul(%x, %w) {torch.outline = "layer.0"} : !t
  %1 = prim.tanh(%0) : !t
  %2 = prim.mul(%1, %two) {torch.outline = "layer.0"} : !t
  %3 = prim.mul(%2, %v) {torch.outline = "layer.1"} : !t
  %4 = prim.tanh(%3) : !t
  %5 = prim.mul(%4, %two) {torch.outline = "layer.1"} : !t
  %6 = prim.exp(%5) {torch.outline = "head"} : !t
  func.return %6 : !t
}

// RUN: ir-opt %s -p 'default{target=c}' --check | filecheck %s
// RUN: ir-opt %s -p 'default{target=c}' | ir-opt -p 'default{target=c}' --check | filecheck %s

!x = !torch.tensor<[s0, 8], f32, "cpu", grad>
!w = !torch.tensor<[8, 8], f32, "cpu", grad>

// The product stays a library call, and what follows it is one kernel in each direction.
// CHECK-LABEL: func.func @forward
// CHECK: torch.aten.mm.default(
// CHECK: fusion.launch(
// CHECK-NOT: fusion.launch
// CHECK-LABEL: func.func @backward
// CHECK: fusion.launch(
// CHECK-NOT: fusion.launch
// CHECK: torch.aten.mm.default(
// CHECK-NOT: fusion.launch
// CHECK: torch.aten.mm.default(

// What gives gradients of gradients stays as it was captured.
// CHECK-LABEL: func.func @reference
// CHECK: torch.aten.tanh.default
func.func @main(%x: !x, %w: !w) -> !x {
  %0 = torch.aten.mm.default(%x, %w) : !x
  %1 = torch.aten.tanh.default(%0) : !x
  %2 = torch.aten.mul.Tensor(%1, %0) : !x
  %3 = torch.result(%2) : !x
  func.return %3 : !x
}

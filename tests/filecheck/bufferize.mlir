// RUN: ir-opt %s --split-input-file -p autodiff,decompose,fuse,lower-to-c,reuse,bufferize --check | filecheck %s
// RUN: ir-opt %s --split-input-file -p default,default --check

!t = !torch.tensor<[256, 256], f32, "cpu">

// A kernel takes the memory of an operand that dies, and else a new buffer.
// CHECK-LABEL: @main(%product
// CHECK-NEXT: %[[A:.*]] = torch.aten.mm.default
// CHECK-NEXT: %[[OUT:.*]] = mem.reuse_if_unique(%[[A]], [256, 1])
// CHECK-NEXT: %[[B:.*]] = fusion.launch(@{{.*}}, [%[[A]]], outs = [%[[OUT]]])
// CHECK-NEXT: mem.free(%[[A]], %[[OUT]])
// CHECK-NEXT: %[[C:.*]] = torch.aten.mm.default(%[[B]], %product)
// CHECK-NEXT: mem.free(%product, %[[B]])
// CHECK-NEXT: mem.alloc([256, 1])
func.func @main(%product: !t) -> (!t, !t) {
  %0 = torch.aten.mm.default(%product, %product) : !t
  %1 = prim.tanh(%0) : !t
  %2 = torch.aten.mm.default(%1, %product) : !t
  %3 = prim.neg(%2) : !t
  func.return %2, %3 : !t, !t
}

// -----

!t = !torch.tensor<[4], f32, "cpu">

// Results share memory with neither an argument nor each other.
// CHECK-LABEL: @main(%separate
// CHECK: %[[COPY:.*]] = mem.copy(%separate)
// CHECK: torch.result(%[[COPY]])
// CHECK: %[[Y:.*]] = torch.aten.cumsum
// CHECK: torch.result(%[[Y]])
// CHECK-NEXT: mem.copy(%[[Y]])
func.func @main(%separate: !t) -> (!t, !t, !t) {
  %0 = torch.result(%separate) : !t
  %1 = torch.aten.cumsum.default(%separate, 0) : !t
  %2 = torch.result(%1) : !t
  %3 = torch.result(%1) : !t
  func.return %0, %2, %3 : !t, !t, !t
}

// -----

!t = !torch.tensor<[256, 256], f32, "cpu">

// An argument is updated in place, once nothing can fail any more.
// CHECK-LABEL: @main(%updated
// CHECK-NEXT: mem.commit()
// CHECK-NEXT: %[[OUT:.*]] = mem.reuse(%updated, [256, 1])
// CHECK-NEXT: fusion.launch(@{{.*}}, [%updated], outs = [%[[OUT]]])
func.func @main(%updated: !t) {
  %0 = prim.neg(%updated) : !t
  %1 = torch.result(%0) : !t
  %2 = torch.write_back(%updated, %1) : !t
  func.return
}

// -----

!g = !torch.tensor<[512, 512], f32, "cpu", grad>

// Backward hands over each large gradient once nothing reads its weight.
// CHECK-LABEL: @main(%staged
// CHECK: func.func @backward
// CHECK: mem.hand_over([%{{[^,]*}}], [
// CHECK: torch.aten.mm
// CHECK: mem.hand_over(
func.func @main(%staged: !g, %v: !g, %w: !g) -> !g {
  %0 = torch.aten.mm.default(%staged, %v) : !g
  %1 = torch.aten.mm.default(%0, %w) : !g
  func.return %1 : !g
}

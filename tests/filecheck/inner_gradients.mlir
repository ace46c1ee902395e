// RUN: ir-opt %s -p autodiff,canonicalize --check | filecheck %s

!x = !torch.tensor<[4], f32, "cpu">
!g = !torch.tensor<[4], f32, "cpu", grad>

// The first derivative is part of forward, and backward is the second.
// CHECK-LABEL: func.func @forward
// CHECK-NOT: torch.grad
// CHECK: torch.aten.cos
// CHECK-LABEL: func.func @backward
// CHECK: torch.aten.sin
func.func @main(%x: !g, %cotangent: !x) -> !g {
  %0 = torch.requires_grad(%x) : !g
  %1 = torch.aten.sin.default(%0) : !g
  %2 = torch.grad([%1], [%0], [%cotangent], create_graph = true) : !g
  %3 = torch.result(%2) : !g
  func.return %3 : !g
}

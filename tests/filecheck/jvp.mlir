// RUN: ir-opt %s -p jvp{wrt=0} --split-input-file --verify-diagnostics | filecheck %s

!g = !torch.tensor<[4, 4], f32, "cpu", grad>
!t = !torch.tensor<[4, 4], f32, "cpu">

// A tangent of zero is never made, and `detach` stops one.
// CHECK-LABEL: @main
// CHECK: %[[Y:.*]] = torch.aten.mm.default(%x, %w)
// CHECK-NEXT: %[[DY:.*]] = torch.aten.mm.default(%tangent, %w)
// CHECK-NEXT: %[[C:.*]] = torch.aten.detach.default(%[[Y]])
// CHECK-NEXT: %[[S:.*]] = torch.aten.add.Tensor(%[[Y]], %[[C]])
// CHECK-NEXT: %[[E:.*]] = prim.exp(%[[S]])
// CHECK-NEXT: %[[DE:.*]] = prim.mul(%[[DY]], %[[E]])
// CHECK-NEXT: func.return %[[E]], %[[DE]]
func.func @main(%x: !g, %w: !g) -> !g {
  %0 = torch.aten.mm.default(%x, %w) : !g
  %1 = torch.aten.detach.default(%0) : !t
  %2 = torch.aten.add.Tensor(%0, %1) : !g
  %3 = prim.exp(%2) : !g
  func.return %3 : !g
}

// -----

!g = !torch.tensor<[s0], f32, "cpu", grad>

// A recorded formula reads the op's result, and stays in its checkpoint.
// CHECK-LABEL: @main
// CHECK: %[[Y:.*]] = torch.aten.tanh.default(%x) {torch.checkpoint = 0
// CHECK-NOT: torch.aten.tanh.default
// CHECK: torch.aten.tanh_backward.default(%tangent, %[[Y]]) {torch.checkpoint = 0
func.func @main(%x: !g) -> !g {
  %0 = torch.checkpoint(%x) : !g {
  ^bb0(%y: !g):
    %1 = func.call @layer(%y) : (!g) -> !g
    torch.yield(%1)
  }
  func.return %0 : !g
}

func.func @layer(%x: !g) -> !g {
  %0 = torch.aten.tanh.default(%x) : !g
  func.return %0 : !g
}

// -----

!t = !torch.tensor<[4], f32, "cpu">
!g = !torch.tensor<[4], f32, "cpu", grad>

// expected-error @below {{jvp needs an argument with grad at position 0}}
func.func @main(%x: !t, %y: !g) -> !t {
  func.return %x : !t
}

// -----

!t = !torch.tensor<[4], f32, "cpu">
!g = !torch.tensor<[4], f32, "cpu", grad>

func.func @main(%x: !g) -> !g {
  %0 = torch.aten.detach.default(%x) : !t
  // expected-error @below {{jvp cannot differentiate torch.attach: it is a custom Function}}
  %1 = torch.attach(@backward, [%0], [%x], []) : !g
  func.return %1 : !g
}

func.func @backward(%grad: !t) -> !t {
  func.return %grad : !t
}

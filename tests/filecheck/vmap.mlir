// RUN: ir-opt %s -p vmap{in-dims=1,none} --split-input-file --verify-diagnostics | filecheck %s

!x = !torch.tensor<[3], f32, "cpu", grad>
!w = !torch.tensor<[2, 3], f32, "cpu">
!y = !torch.tensor<[2], f32, "cpu", grad>

// What the examples share is computed once, and repeated only as a result.
// CHECK-LABEL: @main(%x: !f32_3xs0_grad, %w: !f32_2x3)
// CHECK: %[[X:.*]] = torch.aten.permute.default(%x, [1, 0]) : !f32_s0x3_grad
// CHECK-NEXT: %[[W:.*]] = prim.exp(%w) : !f32_2x3
// CHECK-NEXT: %[[Y:.*]] = torch.aten.linear.default(%[[X]], %[[W]]) : !f32_s0x2_grad
// CHECK-NEXT: torch.result(%[[Y]])
// CHECK-NEXT: torch.aten.expand.default(%[[W]], [s0, 2, 3])
func.func @main(%x: !x, %w: !w) -> (!y, !w) {
  %0 = prim.exp(%w) : !w
  %1 = torch.aten.linear.default(%x, %0) : !y
  func.return %1, %0 : !y, !w
}

// -----

!x = !torch.tensor<[3], f32, "cpu">
!i = !torch.tensor<[3], i64, "cpu">

// An op without a rule is repeated, which fixes the size.
// CHECK: torch.assumptions = #torch.literal<[eq(s1, 2)]>
// CHECK-COUNT-2: torch.aten.take.default
// CHECK-NEXT: torch.aten.stack.default
builtin.module attributes {torch.hints = {s0 = 3 : i64, s1 = 2 : i64}} {
  func.func @main(%x: !torch.tensor<[s0], f32, "cpu">, %i: !i) -> !x {
    %0 = torch.aten.take.default(%x, %i) : !x
    func.return %0 : !x
  }
}

// -----

!x = !torch.tensor<[3], f32, "cpu">

func.func @main(%x: !x, %y: !x) -> !x {
  // expected-error @below {{vmap cannot batch torch.aten.rand_like.default: it is random}}
  %0 = torch.aten.rand_like.default(%y) : !x
  func.return %0 : !x
}

// -----

!x = !torch.tensor<[], f32, "cpu">

// expected-error @below {{vmap cannot make the batch dimension 1 of a}}
func.func @main(%x: !x, %y: !x) -> !x {
  func.return %x : !x
}

// -----

!x = !torch.tensor<[3], f32, "cpu">

// expected-error @below {{vmap needs one of in-dims for each of 1 arguments, got 2}}
func.func @main(%x: !x) -> !x {
  func.return %x : !x
}

// -----

!x = !torch.tensor<[3], f32, "cpu">

func.func @main(%x: !x, %y: !x) -> !x {
  // expected-error @below {{neither writes nor returns a view}}
  %0 = torch.write_back(%y, %x) : !x
  func.return %0 : !x
}

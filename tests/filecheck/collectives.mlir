// RUN: ir-opt %s -p schedule | filecheck %s

!t = !torch.tensor<[64, 64], f32, "cpu">
!two = !torch.tensor<[128, 64], f32, "cpu">
!huge = !torch.tensor<[64, 4096], f32, "cpu">
!one = !torch.tensor<[1, 1], f32, "cpu">

// The gradient of a column parallel layer's input is in flight while that of its weight is computed.
// CHECK-LABEL: @starts_early
// CHECK-NEXT: %[[DX:.*]] = torch.aten.mm
// CHECK-NEXT: all_reduce.default(%[[DX]]
// CHECK-NEXT: torch.aten.mm
// CHECK-NEXT: wait_tensor
// CHECK-NEXT: prim.sin
func.func @starts_early(%dy: !t, %x: !t, %w: !t) -> (!t, !t, !t) {
  %dw = torch.aten.mm.default(%dy, %x) : !t
  %dx = torch.aten.mm.default(%dy, %w) : !t
  %0 = torch._c10d_functional.all_reduce.default(%dx, "sum", "0") : !t
  %1 = torch._c10d_functional.wait_tensor.default(%0) : !t
  %2 = prim.sin(%1) : !t
  func.return %dw, %1, %2 : !t, !t, !t
}

// Also on two groups, and although the second could start at once.
// CHECK-LABEL: @starts_keep_their_order
// CHECK-NEXT: prim.exp
// CHECK-NEXT: all_reduce.default({{.*}} "0")
// CHECK-NEXT: all_reduce.default({{.*}} "1")
// CHECK-NEXT: wait_tensor
// CHECK-NEXT: wait_tensor
func.func @starts_keep_their_order(%x: !t, %y: !t) -> (!t, !t, !t) {
  %e = prim.exp(%x) : !t
  %0 = torch._c10d_functional.all_reduce.default(%e, "sum", "0") : !t
  %1 = torch._c10d_functional.wait_tensor.default(%0) : !t
  %2 = torch._c10d_functional.all_reduce.default(%y, "sum", "1") : !t
  %3 = torch._c10d_functional.wait_tensor.default(%2) : !t
  func.return %e, %1, %3 : !t, !t, !t
}

// A generator is another resource, so random ops run meanwhile, in their order.
// CHECK-LABEL: @passes_random_ops
// CHECK-NEXT: all_reduce
// CHECK-NEXT: torch.aten.rand_like
// CHECK-NEXT: torch.aten.randn_like
// CHECK-NEXT: wait_tensor
func.func @passes_random_ops(%x: !t, %y: !t) -> (!t, !t, !t) {
  %a = torch.aten.rand_like.default(%y) : !t
  %b = torch.aten.randn_like.default(%y) : !t
  %0 = torch._c10d_functional.all_reduce.default(%x, "sum", "0") : !t
  %1 = torch._c10d_functional.wait_tensor.default(%0) : !t
  func.return %a, %b, %1 : !t, !t, !t
}

// CHECK-LABEL: @passes_no_unknown_effect
// CHECK-NEXT: torch.evaluate
// CHECK-NEXT: all_reduce
// CHECK-NEXT: wait_tensor
// CHECK-NEXT: torch.evaluate
func.func @passes_no_unknown_effect(%x: !t, %y: !t) -> !t {
  torch.evaluate(%y)
  %0 = torch._c10d_functional.all_reduce.default(%x, "sum", "0") : !t
  %1 = torch._c10d_functional.wait_tensor.default(%0) : !t
  torch.evaluate(%y)
  func.return %1 : !t
}

// The kernel that reads a tensor last may overwrite it.
// CHECK-LABEL: @operand_is_left_alone_in_flight
// CHECK: all_gather_into_tensor
// CHECK-NEXT: wait_tensor
// CHECK-NEXT: prim.sin
func.func @operand_is_left_alone_in_flight(%x: !t) -> (!two, !t) {
  %e = prim.exp(%x) : !t
  %0 = torch._c10d_functional.all_gather_into_tensor.default(%e, 2, "0") : !two
  %1 = torch._c10d_functional.wait_tensor.default(%0) : !two
  %2 = prim.sin(%e) : !t
  func.return %1, %2 : !two, !t
}

// Started first, the transfer would be in memory together with the exponential.
// CHECK-LABEL: @keeps_the_peak
// CHECK-NEXT: prim.exp
// CHECK-NEXT: prim.sum
// CHECK-NEXT: all_reduce
func.func @keeps_the_peak(%x: !huge, %y: !huge) -> (!one, !huge) {
  %e = prim.exp(%x) : !huge
  %s = prim.sum(%e, [0, 1]) : !one
  %0 = torch._c10d_functional.all_reduce.default(%y, "sum", "0") : !huge
  %1 = torch._c10d_functional.wait_tensor.default(%0) : !huge
  func.return %s, %1 : !one, !huge
}

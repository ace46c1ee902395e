// RUN: ir-opt %s -p decompose | filecheck %s

!t = !torch.tensor<[4, 4], f32, "cpu">
!g = !torch.tensor<[4, 4], f32, "cpu", grad>
!row = !torch.tensor<[4], f32, "cpu">
!half = !torch.tensor<[4, 4], bf16, "cpu">
!mask = !torch.tensor<[4, 4], bool, "cpu">
!complex = !torch.tensor<[4], complex64, "cpu">

// CHECK-LABEL: @broadcasting_is_spelled_out
// CHECK-NEXT: %[[ROWS:.*]] = prim.broadcast(%row, [4, 4])
// CHECK-NEXT: prim.add(%x, %[[ROWS]])
func.func @broadcasting_is_spelled_out(%x: !t, %row: !row) -> !t {
  %0 = torch.aten.add.Tensor(%x, %row) : !t
  func.return %0 : !t
}

// CHECK-LABEL: @half_computes_in_f32
// CHECK-NEXT: %[[WIDE:.*]] = prim.cast(%x, f32)
// CHECK-NEXT: %[[Y:.*]] = prim.exp(%[[WIDE]])
// CHECK-NEXT: prim.cast(%[[Y]], bf16)
func.func @half_computes_in_f32(%x: !half) -> !half {
  %0 = torch.aten.exp.default(%x) : !half
  func.return %0 : !half
}

// CHECK-LABEL: @matrix_products_stay
// CHECK-NEXT: torch.aten.mm.default(%x, %x)
func.func @matrix_products_stay(%x: !t) -> !t {
  %0 = torch.aten.mm.default(%x, %x) : !t
  func.return %0 : !t
}

// CHECK-LABEL: @complex_numbers_stay
// CHECK-NEXT: torch.aten.exp.default(%x)
func.func @complex_numbers_stay(%x: !complex) -> !complex {
  %0 = torch.aten.exp.default(%x) : !complex
  func.return %0 : !complex
}

// In prim ops, its gradient at the bound would be another.
// CHECK-LABEL: @inexact_gradient_waits_for_autodiff
// CHECK: torch.aten.clamp.default(%w
// CHECK-NOT: torch.aten.clamp
// CHECK: func.return
func.func @inexact_gradient_waits_for_autodiff(%w: !g, %x: !t) -> (!g, !t) {
  %zero = torch.constant(0.0) : !torch.scalar<f64, static>
  %0 = torch.aten.clamp.default(%w, min = %zero) : !g
  %1 = torch.aten.clamp.default(%x, min = %zero) : !t
  func.return %0, %1 : !g, !t
}

// CHECK-LABEL: @dropout_draws_one_seed
// CHECK: %[[SEED:.*]] = torch.aten.randint.low({{.*}}) : !i64_0d
// CHECK-NEXT: prim.uniform(%[[SEED]], [4, 4])
// CHECK-NOT: torch.aten
// CHECK: func.return
func.func @dropout_draws_one_seed(%x: !t) -> !t {
  %0, %1 = torch.aten.native_dropout.default(%x, 0.1, true) : !t, !mask
  func.return %0 : !t
}

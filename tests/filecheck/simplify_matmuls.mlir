// RUN: ir-opt %s -p simplify-matmuls --check | filecheck %s

!tall = !torch.tensor<[512, 16], f32, "cpu">
!wide = !torch.tensor<[16, 512], f32, "cpu">
!square = !torch.tensor<[512, 512], f32, "cpu">
!column = !torch.tensor<[4096, 1], f32, "cpu">
!row = !torch.tensor<[1, 16], f32, "cpu">
!narrow = !torch.tensor<[4096, 16], f32, "cpu">

// CHECK-LABEL: @main
// CHECK: %[[SMALL:.*]] = torch.aten.mm.default(%b, %c) : !f32_16x16
// CHECK-NEXT: torch.aten.mm.default(%a, %[[SMALL]])
func.func @main(%a: !tall, %b: !wide, %c: !tall) -> !tall {
  %0 = torch.aten.mm.default(%a, %b) : !square
  %1 = torch.aten.mm.default(%0, %c) : !tall
  func.return %1 : !tall
}

// CHECK-LABEL: @outer_product
// CHECK-NOT: torch.aten.mm
// CHECK: prim.mul
func.func @outer_product(%a: !column, %b: !row) -> !narrow {
  %0 = torch.aten.mm.default(%a, %b) : !narrow
  func.return %0 : !narrow
}

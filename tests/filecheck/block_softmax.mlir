// RUN: ir-opt %s -p 'block-softmax{device=cpu}' | filecheck %s

!wide = !torch.tensor<[2, 152064], f32, "cpu">
!narrow = !torch.tensor<[2, 32000], f32, "cpu">

// CHECK-LABEL: @wide
// CHECK-NEXT: fusion.region(%x)
// CHECK: %[[MAXIMUM:.*]] = prim.amax({{.*}}, [1]) {fusion.tiled}
// CHECK: %[[SUM:.*]] = prim.sum
// CHECK-NEXT: fusion.yield(%[[MAXIMUM]], %[[SUM]])
// CHECK-NOT: prim.sum
func.func @wide(%x: !wide) -> !wide {
  %0 = torch.aten._log_softmax.default(%x, 1, false) : !wide
  func.return %0 : !wide
}

// CHECK-LABEL: @fits_on_chip
// CHECK-NEXT: torch.aten._log_softmax
func.func @fits_on_chip(%x: !narrow) -> !narrow {
  %0 = torch.aten._log_softmax.default(%x, 1, false) : !narrow
  func.return %0 : !narrow
}

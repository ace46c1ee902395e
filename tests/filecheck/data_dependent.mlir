// RUN: ir-opt %s --split-input-file -p decompose,fuse,schedule --check | filecheck %s
// RUN: ir-opt %s --split-input-file -p default --check

!t = !torch.tensor<[8], f32, "cpu">
!mask = !torch.tensor<[8], bool, "cpu">
!places = !torch.tensor<[d0, 1], i64, "cpu">

// The product takes the count by its symbol alone, and still cannot join the comparison's kernel.
// CHECK-LABEL: @main(%x
// CHECK: prim.gt
// CHECK: %[[PLACES:.*]] = torch.aten.nonzero.default
// CHECK-NEXT: torch.define(d0, %[[PLACES]], dim = 0)
// CHECK: prim.mul
func.func @main(%x: !t) -> !t {
  %zero = torch.constant(0.0) : !torch.scalar<f64, static>
  %0 = prim.gt(%x, %zero) : !mask
  %1 = torch.aten.nonzero.default(%0) : !places
  torch.define(d0, %1, dim = 0)
  %count = torch.size(d0) : !torch.scalar<i64, symbolic>
  %2 = prim.mul(%x, %count) : !t
  func.return %2 : !t
}

// -----

!mask = !torch.tensor<[8], bool, "cpu">
!places = !torch.tensor<[d0, 1], i64, "cpu">
!number = !torch.tensor<[], i64, "cpu">

// A sum has a value over nothing. A maximum has none, and no guard can rule that out.
// CHECK-NOT: torch.assumptions
// CHECK-LABEL: @main(%mask
// CHECK-DAG: prim.sum
// CHECK-DAG: torch.aten.max.default
func.func @main(%mask: !mask) -> (!number, !number) {
  %0 = torch.aten.nonzero.default(%mask) : !places
  torch.define(d0, %0, dim = 0)
  %1 = torch.aten.sum.default(%0) : !number
  %2 = torch.aten.max.default(%0) : !number
  func.return %1, %2 : !number, !number
}

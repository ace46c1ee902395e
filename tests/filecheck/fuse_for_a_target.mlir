// RUN: ir-opt %s -p 'fuse{target=nvfuser},lower-to-nvfuser' --check | filecheck %s
// RUN: ir-opt %s -p fuse,lower-to-nvfuser | filecheck %s --check-prefix=UNASKED

!bytes = !torch.tensor<[8], i8, "cpu">
!t = !torch.tensor<[8], f32, "cpu">

// Only what the target cannot fuse stays outside.
// CHECK: prim.neg(%x) {fusion.refusal = "nvFuser has no i8 tensors"}
// CHECK: prim.cast({{.*}}fusion.refusal
// CHECK: fusion.launch(@fused_exp_0,

// UNASKED: fusion.region(%x)
// UNASKED-SAME: fusion.refusal = "nvFuser has no i8 tensors"
func.func @main(%x: !bytes) -> !t {
  %0 = prim.neg(%x) : !bytes
  %1 = prim.cast(%0, f32) : !t
  %2 = prim.exp(%1) : !t
  func.return %2 : !t
}

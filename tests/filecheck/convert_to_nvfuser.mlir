// RUN: ir-opt %s -p 'fuse,outline-kernels{target=nvfuser},convert-to-nvfuser' | filecheck %s
// RUN: ir-opt %s -p fuse,lower-to-nvfuser | ir-opt | filecheck %s
// RUN: ir-opt %s -p fuse,lower-to-nvfuser | ir-opt --emit source | filecheck %s --check-prefix=SOURCE

!x = !torch.tensor<[4, s0, 200], f32, "cuda:0">
!sums = !torch.tensor<[4, s0, 1], f32, "cuda:0">

// The host passes a view with the two leading dimensions merged.
// CHECK: nvfuser.kernel()
// CHECK: %[[Y:.*]] = nvfuser.definition({{..}}200*s0, 200, 1]])
// CHECK-NEXT: %[[X:.*]] = nvfuser.define_tensor(%{{.*}}, [4*s0, 200], [200, 1], 0, [0, 1])
// CHECK-NEXT: %[[SUM:.*]] = nvfuser.sum(%[[X]], [1]) : !nvfuser.val<f32, 1>
// CHECK-NEXT: %[[WIDE:.*]] = nvfuser.broadcast(%[[SUM]], [false, true])
// CHECK-NEXT: %[[D:.*]] = nvfuser.sub(%[[X]], %[[WIDE]])
// CHECK-NEXT: nvfuser.set_allocation_domain(%[[D]], [0, 1])
// CHECK-NEXT: nvfuser.add_output(%[[D]], shape = [4*s0, 200], strides = [200, 1])
// CHECK: fusion.yield(%[[Y]])

// SOURCE: t0 = fd.define_tensor(shape=[-1, 200], dtype=DataType.Float
// SOURCE-NEXT: t1 = fd.ops.sum(t0, [1])
// SOURCE-NEXT: t2 = fd.ops.broadcast(t1, [False, True])
// SOURCE-NEXT: t3 = fd.ops.sub(t0, t2)
// SOURCE-NEXT: t3.set_allocation_domain([t3.axis(0), t3.axis(1)], True)
// SOURCE-NEXT: fd.add_output(t3)
func.func @main(%x: !x) -> !x {
  %0 = prim.sum(%x, [2]) : !sums
  %1 = prim.broadcast(%0, [4, s0, 200]) : !x
  %2 = prim.sub(%x, %1) : !x
  func.return %2 : !x
}

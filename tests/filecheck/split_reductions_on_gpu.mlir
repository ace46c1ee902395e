// RUN: ir-opt %s -p 'fuse,outline-kernels{target=triton},convert-to-loops,tile' | ir-opt -p split-reductions | filecheck %s --check-prefix=SPLIT
// RUN: ir-opt %s -p 'fuse,outline-kernels{target=triton},convert-to-loops,tile,split-reductions' | ir-opt -p distribute | filecheck %s --check-prefix=PROGRAMS

!matrix = !torch.tensor<[4096, 60], f32, "cuda:0">
!row = !torch.tensor<[1, 60], f32, "cuda:0">
!half = !torch.tensor<[1, 60], f16, "cuda:0">

// Each of 32 programs keeps a row of partial sums. A second nest adds those up, and also casts.
// SPLIT: %parts = loop.alloc(1920)
// SPLIT: loop.parallel(4096, tile = 32, programs = 32)
// SPLIT: %[[OWNER:.*]] = loop.owner([%row])
// SPLIT-NEXT: loop.accumulate(%parts, %[[OWNER]] * 60 + %i,
// SPLIT: loop.nest
// SPLIT: loop.parallel(32, reductions = ["sum"]
// SPLIT: loop.cast({{.*}}) : !loop.value<f16>
// SPLIT-NOT: loop.nest

// A program carries a whole tile through its loop, and reduces it once.
// PROGRAMS: loop.spawn(32, warps = 8)
// PROGRAMS: %column = loop.range(1) : !loop.value<index, [1, 64]>
// PROGRAMS: %mask = loop.below(%column, 60)
// PROGRAMS: %[[ZERO:.*]] = loop.constant(0) : !loop.value<f32, [32, 64]>
// PROGRAMS: %[[SUM:.*]] = loop.for(4096, start = %program * 32, step = 1024, carried = [%[[ZERO]]])
// PROGRAMS: loop.load(%in0, %row * 60 + %column, mask = %mask) : !loop.value<f32, [32, 64]>
// PROGRAMS: %total = loop.reduce(%[[SUM]], "sum", 0) : !loop.value<f32, [1, 64]>
// PROGRAMS: loop.store(%parts, {{.*}}, %total, mask = %mask)
func.func @main(%x: !matrix) -> !half {
  %0 = prim.sum(%x, [0]) : !row
  %1 = prim.cast(%0, f16) : !half
  func.return %1 : !half
}

// RUN: ir-opt %s -p 'fuse,outline-kernels{target=c},convert-to-loops' --check | filecheck %s --check-prefix=LOOPS
// RUN: ir-opt %s -p 'fuse,outline-kernels{target=c},convert-to-loops' | ir-opt -p distribute --check | filecheck %s --check-prefix=THREADS
// RUN: ir-opt %s -p 'fuse,outline-kernels{target=c},convert-to-loops,distribute' | ir-opt -p split-reductions --check | filecheck %s --check-prefix=SPLIT
// RUN: ir-opt %s -p 'fuse,outline-kernels{target=c},convert-to-loops,distribute,split-reductions' | ir-opt -p prefetch --check | filecheck %s --check-prefix=PREFETCH
// RUN: ir-opt %s -p 'fuse,outline-kernels{target=c},convert-to-loops,distribute,split-reductions' | ir-opt -p hoist --check | filecheck %s --check-prefix=HOIST
// RUN: not ir-opt %s -p 'fuse,outline-kernels{target=c},hoist' 2>&1 | filecheck %s --check-prefix=EARLY
// RUN: not ir-opt %s -p fuse,convert-to-loops 2>&1 | filecheck %s --check-prefix=NO-KERNEL

!matrix = !torch.tensor<[s0, 512], f32, "cpu">
!column = !torch.tensor<[s0, 1], f32, "cpu">
!row = !torch.tensor<[1, 512], f32, "cpu">

// One nest passes over each row twice. The sum of a row is private to it.
// LOOPS: fusion.stage = "convert-to-loops"
// LOOPS: loop.nest()
// LOOPS-NEXT: loop.parallel(s0)
// LOOPS: %tmp = loop.alloc(1)
// LOOPS: %total = loop.parallel(512, reductions = ["sum"]) : !loop.value<f64>
// LOOPS: loop.load(%in0, %row * 512 + %i)
// LOOPS: loop.store(%tmp, 0,
// LOOPS: loop.parallel(512)
// LOOPS: loop.accumulate(%out0, %i{{.*}}, "sum")

// Each thread takes a run of rows, and has a cache line of its own for the sum.
// THREADS: %team = loop.team(s0, 1024*s0, 32768)
// THREADS: %tmp = loop.alloc(%team * 64)
// THREADS: loop.spawn(%team)
// THREADS: %[[START:.*]], %[[STOP:.*]] = loop.share(s0, %thread, %team)
// THREADS: loop.for(s0, start = %[[START]], stops = [%[[STOP]]])
// THREADS: loop.store(%tmp, %thread * 64,

// Each thread adds to a row of its own, and those are added up in order afterwards.
// SPLIT: %running = loop.alloc(%team * 512) : !loop.buffer<f64>
// SPLIT: loop.spawn(%team)
// SPLIT-NOT: loop.accumulate
// SPLIT: loop.load(%running, %i{{.*}} + %thread * 512)
// SPLIT: loop.for(s0, start = 1, stops = [%team])
// SPLIT: loop.store(%out0,

// PREFETCH: loop.for(512, step = 256)
// PREFETCH: loop.prefetch(%in0, %row * 512 + %tile + 512, 256)
// PREFETCH-NEXT: loop.parallel(512, start = %tile, stops = [%tile + 256])

// HOIST: loop.store(%tmp,
// HOIST-NEXT: loop.load(%tmp,
// HOIST-NEXT: loop.parallel(512)

// EARLY: run 'convert-to-loops' and 'distribute' and 'split-reductions' first
// NO-KERNEL: run 'outline-kernels' first
func.func @main(%x: !matrix) -> !row {
  %0 = prim.sum(%x, [1]) : !column
  %1 = prim.broadcast(%0, [s0, 512]) : !matrix
  %2 = prim.mul(%x, %1) : !matrix
  %3 = prim.sum(%2, [0]) : !row
  func.return %3 : !row
}

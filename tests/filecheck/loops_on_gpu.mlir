// RUN: ir-opt %s -p 'fuse,outline-kernels{target=triton},convert-to-loops,tile,split-reductions,distribute' | ir-opt -p loop-cse | filecheck %s --check-prefix=CSE
// RUN: ir-opt %s -p 'fuse,outline-kernels{target=triton},convert-to-loops,tile,split-reductions,distribute,loop-cse' | ir-opt -p loop-dce | filecheck %s --check-prefix=DCE
// RUN: ir-opt %s -p 'fuse,outline-kernels{target=triton},convert-to-loops,tile,split-reductions,distribute' | ir-opt -p insert-barriers | filecheck %s --check-prefix=BARRIER
// RUN: ir-opt %s -p fuse,lower-to-triton | filecheck %s --check-prefix=DCE

!matrix = !torch.tensor<[4096, 256], f32, "cuda:0">
!column = !torch.tensor<[4096, 1], f32, "cuda:0">

// The second pass over the row takes the row and its sum from registers.
// CSE: %[[X:.*]] = loop.load(%in0,
// CSE: loop.store(%tmp, %row, %total)
// CSE-NOT: loop.load
// CSE: loop.sub(%[[X]], %total)

// So the sum need not reach memory, and no thread has to wait.
// DCE-NOT: loop.alloc
// DCE: loop.reduce
// DCE-NEXT: loop.sub
// DCE-NEXT: loop.store(%out0,

// Without `loop-cse`, they do.
// BARRIER: loop.store(%tmp,
// BARRIER: loop.barrier()
// BARRIER-NEXT: loop.load(%tmp,
func.func @main(%x: !matrix) -> !matrix {
  %0 = prim.sum(%x, [1]) : !column
  %1 = prim.broadcast(%0, [4096, 256]) : !matrix
  %2 = prim.sub(%x, %1) : !matrix
  func.return %2 : !matrix
}

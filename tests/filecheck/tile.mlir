// RUN: ir-opt %s -p 'fuse,outline-kernels{target=c},convert-to-loops,distribute,split-reductions,tile' --check | filecheck %s --check-prefix=C
// RUN: ir-opt %s -p 'fuse,outline-kernels{target=triton},convert-to-loops,tile' | filecheck %s --check-prefix=TRITON

!t = !torch.tensor<[500, 500], f32, "cpu">

// One operand is read down its columns, so both targets work on tiles with two long sides.
// C: loop.for(500, start = %{{.*}}, stops = [%[[STOP:.*]]], step = 32)
// C-NEXT: ^{{.*}}(%[[ROWS:.*]]: !loop.value<index>)
// C-NEXT: loop.for(500, step = 32)
// C-NEXT: ^{{.*}}(%[[COLUMNS:.*]]: !loop.value<index>)
// C-NEXT: loop.parallel(500, start = %[[ROWS]], stops = [%[[ROWS]] + 32, %[[STOP]]])
// C: loop.parallel(500, start = %[[COLUMNS]], stops = [%[[COLUMNS]] + 32])

// TRITON: loop.nest(warps = 2)
// TRITON-NEXT: loop.parallel(500, tile = 8, programs = 63)
// TRITON: loop.parallel(500, tile = 64, programs = 8)
func.func @main(%x: !t, %y: !t) -> !t {
  %0 = prim.permute(%y, [1, 0]) : !t
  %1 = prim.add(%x, %0) : !t
  func.return %1 : !t
}

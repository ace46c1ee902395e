// RUN: ir-opt %s -p inline --check | filecheck %s
// RUN: ir-opt %s -p decompose,cse --check | filecheck %s --check-prefix=KEPT
// RUN: ir-opt %s -p default --check

!g = !torch.tensor<[4], f32, "cpu", grad>

// CHECK-LABEL: @main
// CHECK-NEXT: %[[A:.*]] = torch.aten.sin.default(%x) : !f32_4_grad
// CHECK-NEXT: %[[B:.*]] = prim.exp(%[[A]]) : !f32_4_grad
// CHECK-NEXT: %[[C:.*]] = torch.aten.sin.default(%[[B]]) {torch.checkpoint = 0 : i64}
// CHECK-NEXT: %[[D:.*]] = prim.exp(%[[C]]) {torch.checkpoint = 0 : i64}
// CHECK-NEXT: func.return %[[D]]
// CHECK-NOT: func.func

// KEPT: func.call @layer(%x) : (!f32_4_grad) -> !f32_4_grad
// KEPT: torch.checkpoint(
func.func @main(%x: !g) -> !g {
  %0 = func.call @layer(%x) : (!g) -> !g
  %1 = torch.checkpoint(%0) : !g {
  ^bb0(%y: !g):
    %2 = func.call @layer(%y) : (!g) -> !g
    torch.yield(%2)
  }
  func.return %1 : !g
}

func.func @layer(%x: !g) -> !g {
  %0 = func.call @sine(%x) : (!g) -> !g
  %1 = prim.exp(%0) : !g
  func.return %1 : !g
}

func.func @sine(%x: !g) -> !g {
  %0 = torch.aten.sin.default(%x) : !g
  func.return %0 : !g
}

// RUN: ir-opt %s -p 'decompose,tile-scores{target=c}' | filecheck %s

!heads = !torch.tensor<[4, 256, 32], f32, "cpu">
!turned = !torch.tensor<[4, 32, 256], f32, "cpu">
!scores = !torch.tensor<[4, 256, 256], f32, "cpu">

// The division by the sum has moved behind the second matmul, so one region has all three sinks.
// CHECK-LABEL: @attention
// CHECK: fusion.region
// CHECK: %[[SCORES:.*]] = prim.dot_general
// CHECK-NEXT: %[[PEAK:.*]] = prim.amax(%[[SCORES]], [2])
// CHECK: %[[WEIGHTS:.*]] = prim.exp
// CHECK-NEXT: %[[TOTAL:.*]] = prim.sum(%[[WEIGHTS]], [2])
// CHECK-NEXT: %[[MIXED:.*]] = prim.dot_general(%[[WEIGHTS]]
// CHECK-NEXT: fusion.yield(%[[PEAK]], %[[TOTAL]], %[[MIXED]])
// CHECK-NOT: fusion.region
func.func @attention(%q: !heads, %k: !turned, %v: !heads) -> !heads {
  %0 = torch.aten.bmm.default(%q, %k) : !scores
  %1 = torch.aten._softmax.default(%0, -1, false) : !scores
  %2 = torch.aten.bmm.default(%1, %v) : !heads
  func.return %2 : !heads
}

// CHECK-LABEL: @returns_its_scores
// CHECK-NEXT: torch.aten.bmm
// CHECK-NOT: fusion.region
func.func @returns_its_scores(%q: !heads, %k: !turned) -> !scores {
  %0 = torch.aten.bmm.default(%q, %k) : !scores
  %1 = torch.aten._softmax.default(%0, -1, false) : !scores
  func.return %1 : !scores
}

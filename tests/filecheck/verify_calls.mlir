// RUN: ir-opt %s --split-input-file --verify-diagnostics

!g = !torch.tensor<[4], f32, "cpu", grad>
func.func @layer(%x: !g) -> !g {
  func.return %x : !g
}
func.func @layers(%x: !g) -> !g {
  %0 = func.call @layer(%x) : (!g) -> !g
  %1 = func.call @layer(%0) : (!g) -> !g
  func.return %1 : !g
}

// -----

!t = !torch.tensor<[4], f32, "cpu">
!g = !torch.tensor<[4], f32, "cpu", grad>
func.func @layer(%x: !g) -> !g {
  func.return %x : !g
}
func.func @drops_grad(%x: !g) {
  // expected-error@+1 {{@layer returns !torch.tensor<[4], f32, "cpu", grad>, not}}
  %0 = func.call @layer(%x) : (!g) -> !t
  func.return
}

// -----

func.func @no_callee() {
  // expected-error@+1 {{the module has no function @layer}}
  func.call @layer() : () -> ()
  func.return
}

// -----

func.func @even() {
  // expected-error@+1 {{cannot be recursive, but @even calls @odd calls @even}}
  func.call @odd() : () -> ()
  func.return
}
func.func @odd() {
  func.call @even() : () -> ()
  func.return
}

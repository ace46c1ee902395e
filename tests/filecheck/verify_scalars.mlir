// RUN: ir-opt %s --split-input-file --verify-diagnostics

!static = !torch.scalar<f64, static>
// expected-error@+1 {{a static scalar cannot be an argument}}
func.func @passed(%k: !static) {
  func.return
}

// -----

!static = !torch.scalar<f64, static>
!symbolic = !torch.scalar<f64, symbolic>
func.func @computed(%k: !symbolic) {
  // expected-error@+1 {{only torch.constant makes a static scalar, not torch.scalar.mul}}
  %0 = torch.scalar.mul(%k, 2.0) : !static
  func.return
}

// -----

!symbolic = !torch.scalar<f64, symbolic>
func.func @constant_called_symbolic() {
  // expected-error@+1 {{torch.constant gives !torch.scalar<f64, static>, not !torch.scalar<f64, symbolic>}}
  %0 = torch.constant(0.5) : !symbolic
  func.return
}

// -----

!static = !torch.scalar<f64, static>
!symbolic = !torch.scalar<f64, symbolic>
func.func @not_folded() {
  %0 = torch.constant(0.5) : !static
  // expected-error@+1 {{static scalars are folded}}
  %1 = torch.scalar.mul(%0, %0) : !symbolic
  func.return
}

// -----

// expected-error@+1 {{no argument of @main gives a value to the symbol s0}}
func.func @main() {
  %0 = prim.iota(s0, device("cpu")) : !torch.tensor<[s0], i64, "cpu">
  func.return
}

// -----

!symbolic = !torch.scalar<f64, symbolic>
// expected-error@+1 {{s0 needs an integer scalar}}
func.func @main(%k: !symbolic {torch.symbol = "s0"}) {
  func.return
}

// -----

func.func @main(%mask: !torch.tensor<[8], bool, "cpu">) {
  %0 = torch.aten.nonzero.default(%mask) : !torch.tensor<[d0, 1], i64, "cpu">
  // expected-error@+1 {{prim.iota uses d0 before torch.define}}
  %1 = prim.iota(d0, device("cpu")) : !torch.tensor<[d0], i64, "cpu">
  torch.define(d0, %0, dim = 0)
  func.return
}

// -----

// expected-error@+1 {{no torch.define gives a value to the symbol d0}}
func.func @main() {
  %0 = prim.iota(d0, device("cpu")) : !torch.tensor<[d0], i64, "cpu">
  func.return
}

// -----

func.func @main(%n: !torch.scalar<i64, symbolic>) {
  torch.define(m0, %n)
  // expected-error@+1 {{the symbol m0 is defined twice}}
  torch.define(m0, %n)
  func.return
}

// -----

func.func @main(%n: !torch.scalar<i64, symbolic>) {
  // expected-error@+1 {{torch.define needs a symbolic scalar of the kind of r0}}
  torch.define(r0, %n)
  func.return
}

package statemachine

import "context"

// meterStep is how much memory a read may take before it charges the meter.
const meterStep = 256 << 10

// keyOverhead is roughly what a key costs in a reply besides its own bytes.
const keyOverhead = 192

type meterKey struct{}

// WithMeter makes large reads under ctx call charge before they take more memory. The amounts come from the index, before any value is
// read. charge may wait, and its error ends the read.
func WithMeter(ctx context.Context, charge func(bytes int) error) context.Context {
	return context.WithValue(ctx, meterKey{}, charge)
}

// Charge reports bytes to the meter in ctx, if there is one.
func Charge(ctx context.Context, bytes int) error {
	if charge, ok := ctx.Value(meterKey{}).(func(int) error); ok {
		return charge(bytes)
	}
	return nil
}

// meter adds up small amounts, and charges them in steps.
type meter struct{ unpaid int }

func (m *meter) add(ctx context.Context, bytes int) error {
	if m.unpaid += bytes; m.unpaid < meterStep {
		return nil
	}
	bytes, m.unpaid = m.unpaid, 0
	if err := ctx.Err(); err != nil {
		return err
	}
	return Charge(ctx, bytes)
}

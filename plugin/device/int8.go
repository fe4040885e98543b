package device

// W8A8 is a [Device] that runs checkpoints whose linear layers are stored in
// int8, and round their inputs to int8 too.
type W8A8 interface {
	// NewInt8Linear is NewLinear for a spec in which some part has Int8 weights.
	// Unless it is Split, all have, with the same Input. It is no Embedding.
	NewInt8Linear(spec LinearSpec) (Linear, error)

	// AddBias enqueues the addition of bias, which is one row, to each row of x.
	// A quantizer may give a norm a bias, to centre the next layer's input.
	AddBias(x, bias Tensor)
}

// Int8Weight is a matrix with a row per output, and how to multiply by it. For an
// input x that is rounded to q, output i is
//
//	(Σⱼ qⱼ·Data[i,j] + Offsets[i]) · Scales[i] · t + the part's Bias[i].
//
// With a static Input, t is 1 and the part has no Bias. Otherwise each token has
// t = max|x|/127 and q = round(x/t), and there are no Offsets.
type Int8Weight struct {
	Rows, Cols int
	// Data is row-major, and valid as an [Array]'s is.
	Data    []byte
	Scales  []float32
	Offsets []int32
	// Input is static unless it is zero.
	Input StaticInput
}

// StaticInput rounds every token alike: q = round(x/Scale + ZeroPoint), within
// the range of int8.
type StaticInput struct {
	Scale     float32
	ZeroPoint int8
}

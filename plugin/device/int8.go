package device

// W8A8 is a [Device] that runs checkpoints whose linear layers are stored in
// int8, and round their inputs to int8 too.
type W8A8 interface {
	// NewInt8Linear is called instead of NewLinear when at least one part of spec
	// has Int8 weights. If spec.Split is false, every part has Int8 weights and
	// the same Input. If it is true, int8 and floating-point parts may be mixed.
	// spec.Embedding is always false.
	NewInt8Linear(spec LinearSpec) (Linear, error)

	// AddBias enqueues the addition of bias, which is one row, to each row of x.
	// A quantizer may give a norm a bias, to centre the next layer's input.
	AddBias(x, bias Tensor)
}

// Int8Weight is an int8 weight matrix, with a row per output, and the values that
// dequantize its products. An input row x is first quantized to q. Output i is then
//
//	(Σⱼ qⱼ·Data[i,j] + Offsets[i]) · Scales[i] · t + the part's Bias[i].
//
// With static quantization, Input defines q, t is 1, and the part has no Bias. With
// dynamic quantization, each token has t = max|x|/127 and q = round(x/t), and
// Offsets is empty.
type Int8Weight struct {
	Rows, Cols int
	// Data is row-major. Like an [Array]'s, it may be read-only, and is valid only
	// during the call that it is passed to.
	Data    []byte
	Scales  []float32
	Offsets []int32
	// Input holds the parameters of static quantization. The zero value means dynamic.
	Input StaticInput
	// Bits is 4 if every element of Data, still a byte each, is from -8 to 7, so
	// that the device may store two in a byte. The result is the same if it does
	// not. Otherwise Bits is zero.
	Bits int
}

// StaticInput quantizes every token with the same parameters:
// q = round(x/Scale + ZeroPoint), clamped to the range of int8.
type StaticInput struct {
	Scale     float32
	ZeroPoint int8
}

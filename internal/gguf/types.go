package gguf

import "fmt"

// Type is the form of a tensor's elements, by the format's number for it.
type Type uint32

// The types that Belay reads.
const (
	F32  Type = 0
	F16  Type = 1
	Q40  Type = 2
	Q41  Type = 3
	Q50  Type = 6
	Q51  Type = 7
	Q80  Type = 8
	Q2K  Type = 10
	Q3K  Type = 11
	Q4K  Type = 12
	Q5K  Type = 13
	Q6K  Type = 14
	BF16 Type = 30
)

const supportedTypes = "F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0 or Q2_K to Q6_K"

// types has sizes only for the types that Belay reads.
var types = map[Type]struct {
	name           string
	weights, bytes int
}{
	F32: {"F32", 1, 4}, F16: {"F16", 1, 2}, BF16: {"BF16", 1, 2},
	Q40: {"Q4_0", 32, 18}, Q41: {"Q4_1", 32, 20}, Q50: {"Q5_0", 32, 22}, Q51: {"Q5_1", 32, 24}, Q80: {"Q8_0", 32, 34},
	Q2K: {"Q2_K", 256, 84}, Q3K: {"Q3_K", 256, 110}, Q4K: {"Q4_K", 256, 144}, Q5K: {"Q5_K", 256, 176}, Q6K: {"Q6_K", 256, 210},

	9: {name: "Q8_1"}, 15: {name: "Q8_K"}, 16: {name: "IQ2_XXS"}, 17: {name: "IQ2_XS"}, 18: {name: "IQ3_XXS"}, 19: {name: "IQ1_S"},
	20: {name: "IQ4_NL"}, 21: {name: "IQ3_S"}, 22: {name: "IQ2_S"}, 23: {name: "IQ4_XS"}, 24: {name: "I8"}, 25: {name: "I16"},
	26: {name: "I32"}, 27: {name: "I64"}, 28: {name: "F64"}, 29: {name: "IQ1_M"}, 31: {name: "Q4_0_4_4"}, 32: {name: "Q4_0_4_8"},
	33: {name: "Q4_0_8_8"}, 34: {name: "TQ1_0"}, 35: {name: "TQ2_0"}, 39: {name: "MXFP4"}, 40: {name: "NVFP4"}, 41: {name: "Q1_0"},
	42: {name: "Q2_0"}, 43: {name: "F8_E4M3"},
}

// String returns llama.cpp's name for the type.
func (t Type) String() string {
	if known, ok := types[t]; ok {
		return known.name
	}
	return fmt.Sprint("number ", uint32(t))
}

// Block returns the weights and the bytes in a block, or zeros if the type is not supported.
func (t Type) Block() (weights, bytes int) { return types[t].weights, types[t].bytes }

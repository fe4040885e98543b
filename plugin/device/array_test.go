package device_test

import (
	"encoding/binary"
	"math"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

func encode16(dtype plugin.DType, v float32) uint16 {
	var b [2]byte
	device.Encode(b[:], dtype, []float32{v})
	return binary.LittleEndian.Uint16(b[:])
}

func decode16(dtype plugin.DType, bits uint16) float32 {
	var v [1]float32
	device.Decode(v[:], dtype, []byte{byte(bits), byte(bits >> 8)})
	return v[0]
}

func TestEncodeByHand(t *testing.T) {
	for _, c := range []struct {
		value             float32
		float16, bfloat16 uint16
	}{
		{0, 0x0000, 0x0000},
		{1, 0x3c00, 0x3f80},
		{-2.5, 0xc100, 0xc020},
		{1.0 / 3, 0x3555, 0x3eab},
		{1 + 0x1p-8, 0x3c04, 0x3f80},
		{1 + 0x3p-8, 0x3c0c, 0x3f82},
		{65504, 0x7bff, 0x4780},
		{65520, 0x7c00, 0x4780},
		{0x1p-14, 0x0400, 0x3880},
		{0x1p-24, 0x0001, 0x3380},
		{-0x1p-25, 0x8000, 0xb300},
		{math.MaxFloat32, 0x7c00, 0x7f80},
		{float32(math.Inf(-1)), 0xfc00, 0xff80},
	} {
		assert.Equal(t, c.float16, encode16(plugin.Float16, c.value), "float16 of %v", c.value)
		assert.Equal(t, c.bfloat16, encode16(plugin.BFloat16, c.value), "bfloat16 of %v", c.value)
	}
}

func TestEvery16BitValueDecodesExactlyAndRoundsToEven(t *testing.T) {
	for dtype, fractionBits := range map[plugin.DType]int{plugin.Float16: 10, plugin.BFloat16: 7} {
		one, bias := 1<<fractionBits, 1<<(14-fractionBits)-1
		// value is the definition in IEEE 754, with infinity as the next power of two.
		value := func(bits int) float64 {
			if bits < one {
				return math.Ldexp(float64(bits), 1-bias-fractionBits)
			}
			return math.Ldexp(float64(one+bits%one), bits/one-bias-fractionBits)
		}
		infinity := 0x8000 - one
		for signBit, sign := range map[int]float32{0: 1, 0x8000: -1} {
			for bits := range infinity {
				exact, half := sign*float32(value(bits)), sign*float32((value(bits)+value(bits+1))/2)
				got := [...]uint32{
					math.Float32bits(decode16(dtype, uint16(signBit|bits))),
					uint32(encode16(dtype, exact)),
					uint32(encode16(dtype, math.Nextafter32(half, 0))),
					uint32(encode16(dtype, half)),
					uint32(encode16(dtype, math.Nextafter32(half, sign*math.MaxFloat32))),
				}
				h := uint32(signBit | bits)
				if want := [...]uint32{math.Float32bits(exact), h, h, h + h%2, h + 1}; got != want {
					t.Fatalf("%s %#04x: decoded, encoded, and rounded below, at and above half way: got %#x, want %#x", dtype, h, got, want)
				}
			}
			assert.Equal(t, sign*float32(math.Inf(1)), decode16(dtype, uint16(signBit|infinity)))
			for bits := infinity + 1; bits < 0x8000; bits++ {
				assert.True(t, math.IsNaN(float64(decode16(dtype, uint16(signBit|bits)))))
			}
		}
	}
}

func TestNaNStaysNaN(t *testing.T) {
	for _, dtype := range []plugin.DType{plugin.Float16, plugin.BFloat16} {
		for _, bits := range []uint32{0x7f800001, 0x7fc00000, 0x7fffffff, 0xff800001, 0xffffffff} {
			got := decode16(dtype, encode16(dtype, math.Float32frombits(bits)))
			assert.True(t, math.IsNaN(float64(got)), "%s of %#x is %v", dtype, bits, got)
		}
	}
}

func TestArraysAreLittleEndianAndRowMajor(t *testing.T) {
	a := device.NewArray(plugin.Float32, 2, []float32{1, 2, -2.5, 1 + 0x1p-8, 5, 6})
	assert.Equal(t, 3, a.Rows)
	middle := a.Slice(1, 2)
	assert.Equal(t, []byte{0, 0, 0x20, 0xc0, 0, 0x80, 0x80, 0x3f}, middle.Data)
	assert.Equal(t, device.Array{DType: plugin.BFloat16, Rows: 1, Cols: 2, Data: []byte{0x20, 0xc0, 0x80, 0x3f}}, middle.As(plugin.BFloat16))
	assert.Equal(t, []float32{1, 2, -2.5, 1 + 0x1p-8, 5, 6}, a.As(plugin.Float16).Float32s())
	assert.Same(t, &a.Data[0], &a.As(plugin.Float32).Data[0], "no copy for the same type")
}

package safetensors

import (
	"bytes"
	"encoding/binary"
	"math/big"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func file(header string, dataBytes int) []byte {
	return append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header+strings.Repeat("x", dataBytes)...)
}

func readHeader(data []byte) ([]Entry, error) {
	return ReadHeader(bytes.NewReader(data), int64(len(data)))
}

const mixedHeader = `{"__metadata__":{"format":"pt"},
	"fp8":   {"dtype":"F8_E4M3","shape":[3],  "data_offsets":[4,7]},
	"later": {"dtype":"F2_NEW", "shape":[4],  "data_offsets":[7,8]},
	"empty": {"dtype":"F16",    "shape":[0,9],"data_offsets":[4,4]},
	"scalar":{"dtype":"F32",    "shape":[],   "data_offsets":[0,4]}}  `

func TestEveryTypeIsListedInTheFilesOrder(t *testing.T) {
	got, err := readHeader(file(mixedHeader, 8))
	require.NoError(t, err)
	at := int64(8 + len(mixedHeader))
	assert.Equal(t, []Entry{
		{"scalar", F32, []uint64{}, at, at + 4},
		{"empty", F16, []uint64{0, 9}, at + 4, at + 4},
		{"fp8", "F8_E4M3", []uint64{3}, at + 4, at + 7},
		{"later", "F2_NEW", []uint64{4}, at + 7, at + 8},
	}, got)
}

func TestEveryTruncationIsRecognised(t *testing.T) {
	whole := file(mixedHeader, 8)
	for n := range whole {
		_, err := readHeader(whole[:n])
		assert.ErrorIs(t, err, ErrTruncated, n)
	}
}

// badHeaders maps the header of a file with 4 bytes of data to its error.
var badHeaders = map[string]string{
	`{"a":`:                                 "corrupt safetensors header",
	`{}`:                                    "its header accounts for 10",
	`{"a":1}`:                               `"a" needs a dtype`,
	`{"a":null}`:                            `"a" needs a dtype`,
	`{"a":{"dtype":"I8","shape":[4]}}`:      `"a" has 0 bytes`,
	entry("I8", "[-4]", "[0,4]"):            `"a" needs a dtype`,
	entry("I8", "[4]", "[0,4,8]"):           `"a" needs a dtype`,
	entry("I8", "[4]", "[4,0]"):             "impossible offsets 4 and 0",
	entry("I8", "[3]", "[1,4]"):             `"a" begins at byte`,
	entry("F32", "[2]", "[0,4]"):            "do not fit its type F32 and shape [2]",
	entry("F32", "["+wraps+"]", "[0,4]"):    "do not fit",
	entry("U8", "[4]", "[0,"+maxUint64+"]"): "impossible offsets",

	`{"a":{"dtype":"I8","shape":[4],"data_offsets":[0,4]},"b":{"dtype":"I8","shape":[2],"data_offsets":[2,4]}}`: `"b" begins at byte`,
	`{"a":{"dtype":"I8","shape":[4],"data_offsets":[0,4]},"a":{"dtype":"U8","shape":[4],"data_offsets":[0,4]}}`: "duplicate",
}

const (
	maxUint64 = "18446744073709551615"
	// wraps is 2^62 + 1. Four times that is 4 in 64 bits.
	wraps = "4611686018427387905"
)

func entry(dtype, shape, offsets string) string {
	return `{"a":{"dtype":"` + dtype + `","shape":` + shape + `,"data_offsets":` + offsets + `}}`
}

func TestABadHeaderIsRefusedWithItsCause(t *testing.T) {
	for header, want := range badHeaders {
		_, err := readHeader(file(header, 4))
		assert.ErrorContains(t, err, want, header)
		assert.NotErrorIs(t, err, ErrTruncated, header)
	}
}

func TestAHeaderBeyondTheFormatsLimitIsNotRead(t *testing.T) {
	start := append(binary.LittleEndian.AppendUint64(nil, maxHeaderBytes+1), "{       "...)
	_, err := ReadHeader(bytes.NewReader(start), 1<<40)
	assert.ErrorContains(t, err, "not a safetensors file")
}

func TestEncodeWritesTheFormat(t *testing.T) {
	const header = `{"__metadata__":{"format":"pt"},"a":{"dtype":"I8","shape":[],"data_offsets":[0,1]},"b":{"dtype":"F16","shape":[1],"data_offsets":[1,3]}}`
	got := Encode(map[string]Tensor{"b": {F16, []uint64{1}, []byte("xx")}, "a": {I8, nil, []byte("x")}})
	assert.Equal(t, string(file(header+strings.Repeat(" ", -len(header)&7), 3)), string(got))
}

func FuzzReadHeader(f *testing.F) {
	f.Add(file(mixedHeader, 8))
	for header := range badHeaders {
		f.Add(file(header, 4))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		entries, err := readHeader(data)
		if err != nil {
			require.NotContains(t, err.Error(), "\n")
			return
		}
		end := int64(lengthBytes + binary.LittleEndian.Uint64(data))
		for _, e := range entries {
			require.Equal(t, end, e.Start)
			require.GreaterOrEqual(t, e.End, e.Start)
			end = e.End
			size := new(big.Int).SetUint64(e.DType.size())
			for _, length := range e.Shape {
				size.Mul(size, new(big.Int).SetUint64(length))
			}
			require.True(t, e.DType.size() == 0 || size.Cmp(big.NewInt(e.End-e.Start)) == 0)
		}
		require.EqualValues(t, len(data), end)
	})
}

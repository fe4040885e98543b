// Package safetensors reads and writes the safetensors format: the length of a
// header in 8 bytes, the header, which is a JSON object, and the tensors' bytes.
package safetensors

import (
	"cmp"
	"encoding/binary"
	"encoding/json"
	"encoding/json/jsontext"
	jsonv2 "encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"math/bits"
	"slices"
)

const (
	lengthBytes = 8
	// maxHeaderBytes is the format's own limit.
	maxHeaderBytes = 100_000_000
	metadataKey    = "__metadata__"
)

// ErrTruncated marks a file that ends before its header says it does.
var ErrTruncated = errors.New("truncated")

// DType is the type of a tensor's elements, as a file spells it.
type DType string

// The types that Belay reads. A file may hold any others.
const (
	BF16 DType = "BF16"
	F16  DType = "F16"
	F32  DType = "F32"
	I8   DType = "I8"
	I32  DType = "I32"
	I64  DType = "I64"
	U8   DType = "U8"
	U64  DType = "U64"

	F8E4M3 DType = "F8_E4M3"
	F8E8M0 DType = "F8_E8M0"
)

// size returns the bytes in an element, or 0 for a type that Belay does not read.
func (t DType) size() uint64 {
	switch t {
	case I8, U8, F8E4M3, F8E8M0:
		return 1
	case BF16, F16:
		return 2
	case F32, I32:
		return 4
	case I64, U64:
		return 8
	}
	return 0
}

// Entry describes one tensor of a file.
type Entry struct {
	Name  string
	DType DType
	Shape []uint64
	// Start and End are offsets from the beginning of the file.
	Start, End int64
}

// headerEntry is an [Entry] as the header spells it. Its offsets count from the
// end of the header.
type headerEntry struct {
	DType   DType     `json:"dtype"`
	Shape   []uint64  `json:"shape"`
	Offsets [2]uint64 `json:"data_offsets"`
}

// ReadHeader lists the tensors of a file of the given size, in the file's order.
// It checks that they fill the file exactly, and that each one of a type that
// this package names has the bytes that its shape calls for.
func ReadHeader(file io.ReaderAt, size int64) ([]Entry, error) {
	header, err := readJSON(file, size)
	if err != nil {
		return nil, err
	}
	dataStart := int64(lengthBytes + len(header))
	entries, err := parseEntries(header, dataStart)
	if err != nil {
		return nil, fmt.Errorf("corrupt safetensors header: %w", err)
	}
	end := dataStart
	for _, e := range entries {
		if e.Start != end {
			return nil, fmt.Errorf("corrupt safetensors header: tensor %q begins at byte %d, but the data before it end at %d", e.Name, e.Start, end)
		}
		end = e.End
	}
	switch {
	case size < end:
		return nil, fmt.Errorf("%w: it has %d of %d bytes; download it again", ErrTruncated, size, end)
	case size > end:
		return nil, fmt.Errorf("it has %d bytes, but its header accounts for %d; download it again", size, end)
	}
	return entries, nil
}

// readJSON returns the header's bytes. It never allocates more than the file holds.
func readJSON(file io.ReaderAt, size int64) ([]byte, error) {
	if size <= lengthBytes {
		return nil, fmt.Errorf("%w at %d bytes, before its header; download it again", ErrTruncated, size)
	}
	start := make([]byte, min(size, 16))
	if _, err := file.ReadAt(start, 0); err != nil {
		return nil, err
	}
	length := binary.LittleEndian.Uint64(start)
	switch {
	case length > maxHeaderBytes || start[lengthBytes] != '{':
		return nil, fmt.Errorf("not a safetensors file: it begins with %q", start)
	case int64(length) > size-lengthBytes:
		return nil, fmt.Errorf("%w at %d bytes, within its header; download it again", ErrTruncated, size)
	}
	header := make([]byte, length)
	_, err := file.ReadAt(header, lengthBytes)
	return header, err
}

func parseEntries(header []byte, dataStart int64) ([]Entry, error) {
	// Version 2 of the JSON package refuses a name that is there twice.
	var members map[string]jsontext.Value
	if err := jsonv2.Unmarshal(header, &members); err != nil {
		return nil, err
	}
	delete(members, metadataKey)
	entries := make([]Entry, 0, len(members))
	for _, name := range slices.Sorted(maps.Keys(members)) {
		var h headerEntry
		if jsonv2.Unmarshal(members[name], &h) != nil || h.DType == "" || h.Shape == nil {
			return nil, fmt.Errorf("tensor %q needs a dtype, a shape and two data_offsets", name)
		}
		start, end := h.Offsets[0], h.Offsets[1]
		switch {
		case start > end || end > uint64(math.MaxInt64-dataStart):
			return nil, fmt.Errorf("tensor %q has the impossible offsets %d and %d", name, start, end)
		case h.DType.size() > 0 && !fills(h.DType, h.Shape, end-start):
			return nil, fmt.Errorf("tensor %q has %d bytes, which do not fit its type %s and shape %v", name, end-start, h.DType, h.Shape)
		}
		entries = append(entries, Entry{Name: name, DType: h.DType, Shape: h.Shape, Start: dataStart + int64(start), End: dataStart + int64(end)})
	}
	slices.SortStableFunc(entries, func(a, b Entry) int { return cmp.Or(cmp.Compare(a.Start, b.Start), cmp.Compare(a.End, b.End)) })
	return entries, nil
}

// fills reports whether a tensor takes exactly n bytes.
func fills(dtype DType, shape []uint64, n uint64) bool {
	product := dtype.size()
	for _, length := range shape {
		var overflow uint64
		if overflow, product = bits.Mul64(product, length); overflow != 0 {
			return false
		}
	}
	return product == n
}

// Tensor is a tensor with its bytes.
type Tensor struct {
	DType DType
	Shape []uint64
	Data  []byte
}

// Encode returns a file that holds the tensors, in the order of their names.
func Encode(tensors map[string]Tensor) []byte {
	members := map[string]any{metadataKey: map[string]string{"format": "pt"}}
	var data []byte
	for _, name := range slices.Sorted(maps.Keys(tensors)) {
		t, start := tensors[name], uint64(len(data))
		data = append(data, t.Data...)
		members[name] = headerEntry{DType: t.DType, Shape: append([]uint64{}, t.Shape...), Offsets: [2]uint64{start, uint64(len(data))}}
	}
	header, _ := json.Marshal(members) // Strings and integers always have a JSON form.
	for len(header)%lengthBytes != 0 {
		header = append(header, ' ') // This aligns the data.
	}
	return slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header, data)
}

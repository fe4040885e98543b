// Package gguf reads llama.cpp's file format, and describes the model in such a file in
// the terms of transformers: a config.json, and tensors under their usual names.
package gguf

import (
	"bufio"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/bits"
	"slices"
)

// Magic begins every GGUF file.
const Magic = "GGUF"

// These bounds are far beyond any real file's. The largest vocabularies take 16 MB.
const (
	maxHeaderBytes = 64 << 20
	maxEntries     = 1 << 16 // Of keys, and of tensors.
	maxNameBytes   = 1 << 10
	maxDimensions  = 4
	maxElements    = 1 << 48
)

// ErrTruncated marks a file that is shorter than its header says.
var ErrTruncated = errors.New("the file is truncated or damaged")

// Header is the beginning of one file: its metadata, and where its tensors are.
type Header struct {
	metadata map[string]any
	tensors  []Tensor
}

// Tensor says where a tensor's bytes are.
type Tensor struct {
	Name string
	Type Type
	// Shape has the outermost dimension first, as in transformers. The file has it last.
	Shape []int
	// Part counts the files of a split model from 0. Start and End are offsets in that file.
	Part       int
	Start, End int64
}

// ReadHeader reads the header of a file with that many bytes, and little more. It refuses
// a tensor of an unsupported type, or one that does not lie within the file.
func ReadHeader(r io.Reader, size int64) (*Header, error) {
	d := &decoder{r: bufio.NewReaderSize(r, 64<<10), size: size}
	d.readVersion()
	tensors, keys := d.count("tensors", 24, maxEntries), d.count("metadata keys", 13, maxEntries)
	h := &Header{metadata: map[string]any{}}
	for i := 0; i < keys && d.err == nil; i++ {
		key := d.name()
		if _, ok := h.metadata[key]; ok {
			d.fail("the header has the key %q twice", key)
		}
		h.metadata[key] = d.value(key)
	}
	for i := 0; i < tensors && d.err == nil; i++ {
		h.tensors = append(h.tensors, d.tensor())
	}
	if d.err != nil {
		return nil, d.err
	}
	if err := h.place(d.offset, size); err != nil {
		return nil, err
	}
	return h, nil
}

// place turns the tensors' offsets, which count from the aligned end of the header, into
// offsets in the file.
func (h *Header) place(headerEnd, size int64) error {
	m := fields{metadata: h.metadata}
	alignment := get(&m, "general.alignment", int64(32))
	if m.err != nil || alignment < 1 || alignment > 1<<30 || alignment&(alignment-1) != 0 {
		return cmp.Or(m.err, fmt.Errorf("general.alignment is %d, which is not a power of two", alignment))
	}
	data := (headerEnd + alignment - 1) &^ (alignment - 1)
	slices.SortStableFunc(h.tensors, func(a, b Tensor) int { return cmp.Compare(a.Start, b.Start) })
	end := data
	for i := range h.tensors {
		t := &h.tensors[i]
		t.Start, t.End = t.Start+data, t.End+data
		switch {
		case t.End > size:
			return fmt.Errorf("%w: it has %d bytes, but tensor %q ends at byte %d; download it again", ErrTruncated, size, t.Name, t.End)
		case t.Start < end || t.Start%alignment != 0:
			return fmt.Errorf("tensor %q overlaps another, or is not aligned to %d bytes", t.Name, alignment)
		}
		end = t.End
	}
	return nil
}

// decoder keeps its first error, and from then on reads zeros.
type decoder struct {
	r            *bufio.Reader
	offset, size int64
	err          error
	scratch      [8]byte
}

func (d *decoder) fail(format string, args ...any) {
	if d.err == nil {
		d.err = fmt.Errorf(format, args...)
	}
}

// appendBytes grows dst only as the bytes arrive, so a false length allocates little.
func (d *decoder) appendBytes(dst []byte, n int) []byte {
	if d.offset+int64(n) > maxHeaderBytes {
		d.fail("the header is larger than %d bytes, so the file is damaged", maxHeaderBytes)
	}
	for n > 0 && d.err == nil {
		chunk, err := d.r.Peek(min(n, d.r.Size()))
		if err == io.EOF || d.offset+int64(len(chunk)) > d.size {
			d.fail("%w: it ends within its header, after %d bytes; download it again", ErrTruncated, d.size)
		} else if err != nil {
			d.fail("%w", err)
		}
		if len(chunk) > cap(dst)-len(dst) {
			dst = slices.Grow(dst, max(len(chunk), len(dst))) // Append grows a large slice by only a quarter.
		}
		dst, n, d.offset = append(dst, chunk...), n-len(chunk), d.offset+int64(len(chunk))
		_, _ = d.r.Discard(len(chunk)) // They are in the buffer.
	}
	return dst
}

// fixed reads up to 8 bytes, which are valid until the next call.
func (d *decoder) fixed(n int) []byte {
	if d.appendBytes(d.scratch[:0], n); d.err != nil {
		clear(d.scratch[:])
	}
	return d.scratch[:n]
}

func (d *decoder) uint32() uint32 { return binary.LittleEndian.Uint32(d.fixed(4)) }
func (d *decoder) uint64() uint64 { return binary.LittleEndian.Uint64(d.fixed(8)) }

// count reads a number of things that each take at least so many bytes.
func (d *decoder) count(things string, least, most int) int {
	switch n := d.uint64(); {
	case d.err != nil:
	case n > uint64(d.size-d.offset)/uint64(least):
		d.fail("%w: its header claims %d %s, but only %d bytes follow; download it again", ErrTruncated, n, things, d.size-d.offset)
	case n > uint64(most):
		d.fail("the header claims %d %s, and no model has more than %d, so the file is damaged", n, things, most)
	default:
		return int(n)
	}
	return 0
}

func (d *decoder) name() string {
	return string(d.appendBytes(nil, d.count("bytes in a name", 1, maxNameBytes)))
}

func (d *decoder) readVersion() {
	switch magic := string(d.fixed(4)); magic {
	case Magic:
	case "vers":
		d.fail("a git-lfs pointer stands in for the file; run `git lfs pull` in its folder")
	default:
		d.fail("not a GGUF file: it begins with %q", magic)
	}
	switch version := d.uint32(); {
	case version == 2 || version == 3:
	case bits.ReverseBytes32(version) == 2 || bits.ReverseBytes32(version) == 3:
		d.fail("a big-endian GGUF file is not supported; use the little-endian one")
	default:
		d.fail("GGUF version %d is not supported, only 2 and 3", version)
	}
}

func (d *decoder) tensor() Tensor {
	t := Tensor{Name: d.name()}
	dimensions, elements := d.uint32(), uint64(1)
	if dimensions < 1 || dimensions > maxDimensions {
		d.fail("tensor %q claims %d dimensions, so the file is damaged", t.Name, dimensions)
	}
	for i := uint32(0); i < dimensions && d.err == nil; i++ {
		n := d.uint64()
		if n < 1 || n > maxElements/elements {
			d.fail("tensor %q claims a dimension of %d, so the file is damaged", t.Name, n)
		}
		t.Shape, elements = slices.Insert(t.Shape, 0, int(n)), elements*n
	}
	t.Type = Type(d.uint32())
	offset := d.uint64()
	switch weights, bytes := t.Type.Block(); {
	case d.err != nil:
	case weights == 0:
		d.fail("tensor %q has type %s, which is not supported; use a file in %s", t.Name, t.Type, supportedTypes)
	case t.Shape[len(t.Shape)-1]%weights != 0:
		d.fail("tensor %q has rows of %d, but %s needs a multiple of %d", t.Name, t.Shape[len(t.Shape)-1], t.Type, weights)
	case offset > maxElements:
		d.fail("tensor %q claims to begin at byte %d, so the file is damaged", t.Name, offset)
	default:
		t.Start = int64(offset)
		t.End = t.Start + int64(elements)/int64(weights)*int64(bytes)
	}
	return t
}

package gguf

import (
	"encoding/binary"
	"fmt"
	"math"
)

// kind is the type of a metadata value.
type kind uint32

const (
	kindUint8 kind = iota
	kindInt8
	kindUint16
	kindInt16
	kindUint32
	kindInt32
	kindFloat32
	kindBool
	kindString
	kindArray
	kindUint64
	kindInt64
	kindFloat64
)

// size returns the bytes in a number or a boolean, and 0 for any other kind.
func (k kind) size() int {
	switch k {
	case kindUint8, kindInt8, kindBool:
		return 1
	case kindUint16, kindInt16:
		return 2
	case kindUint32, kindInt32, kindFloat32:
		return 4
	case kindUint64, kindInt64, kindFloat64:
		return 8
	default:
		return 0
	}
}

// decode returns an int64, a float32 or a bool.
func (k kind) decode(data []byte) any {
	var padded [8]byte
	copy(padded[:], data[:k.size()])
	n := binary.LittleEndian.Uint64(padded[:])
	switch k {
	case kindInt8, kindInt16, kindInt32:
		unused := 64 - 8*k.size()
		return int64(n<<unused) >> unused
	case kindFloat32:
		return math.Float32frombits(uint32(n))
	case kindFloat64:
		return float32(math.Float64frombits(n))
	case kindBool:
		return n != 0
	default:
		return int64(n)
	}
}

// array keeps a list as the file has it, since most readers never look at the vocabulary.
type array struct {
	kind kind
	len  int
	// data has a string's length in 4 bytes.
	data []byte
}

func (d *decoder) value(key string) any {
	switch k := kind(d.uint32()); {
	case k == kindString:
		return string(d.appendBytes(nil, d.count("bytes in a string", 1, maxHeaderBytes)))
	case k == kindArray:
		return d.array(key)
	case k.size() > 0:
		return k.decode(d.fixed(k.size()))
	default:
		d.fail("the key %q has a value of the unknown type %d", key, k)
		return nil
	}
}

func (d *decoder) array(key string) array {
	const maxLen = 1 << 22
	a, things := array{kind: kind(d.uint32())}, fmt.Sprintf("entries in %q", key)
	switch {
	case a.kind == kindString:
		a.len = d.count(things, 8, maxLen)
		for i := 0; i < a.len && d.err == nil; i++ {
			n := d.count("bytes in a string", 1, maxHeaderBytes)
			a.data = d.appendBytes(binary.LittleEndian.AppendUint32(a.data, uint32(n)), n)
		}
	case a.kind.size() > 0:
		a.len = d.count(things, a.kind.size(), maxLen)
		a.data = d.appendBytes(nil, a.len*a.kind.size())
	default:
		d.fail("the key %q has a list of the unsupported type %d", key, a.kind)
	}
	return a
}

// fields reads the keys under a prefix, and keeps the first error.
type fields struct {
	metadata map[string]any
	prefix   string
	err      error
}

type scalar interface {
	int64 | float32 | bool | string
}

func (m *fields) fail(format string, args ...any) {
	if m.err == nil {
		m.err = fmt.Errorf(format, args...)
	}
}

func (m *fields) has(key string) bool { return m.metadata[m.prefix+key] != nil }

// get returns a key's value, or fallback if it is absent.
func get[T scalar](m *fields, key string, fallback T) T {
	value := m.metadata[m.prefix+key]
	if n, whole := value.(int64); whole {
		if x, ok := any(float32(n)).(T); ok {
			return x
		}
	}
	if x, ok := value.(T); ok {
		return x
	}
	if value != nil {
		m.fail("%s%s is not a single %T", m.prefix, key, fallback)
	}
	return fallback
}

// need is get for a key that must be there.
func need[T scalar](m *fields, key string) (zero T) {
	if !m.has(key) {
		m.fail("the header has no %s%s", m.prefix, key)
	}
	return get(m, key, zero)
}

// list returns a key's values, or nil if it is absent.
func list[T scalar](m *fields, key string) []T {
	if !m.has(key) {
		return nil
	}
	a, ok := m.metadata[m.prefix+key].(array)
	values := make([]T, a.len)
	if texts, wanted := any(values).([]string); wanted && a.kind == kindString {
		all, at := string(a.data), 0
		for i := range texts {
			n := int(binary.LittleEndian.Uint32(a.data[at:]))
			texts[i], at = all[at+4:][:n], at+4+n
		}
		return values
	}
	ok = ok && a.kind != kindString
	for i := 0; i < a.len && ok; i++ {
		values[i], ok = a.kind.decode(a.data[i*a.kind.size():]).(T)
	}
	if !ok {
		m.fail("%s%s is not a %T", m.prefix, key, values)
		return nil
	}
	return values
}

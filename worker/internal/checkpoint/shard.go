package checkpoint

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"os"

	"github.com/edsrzf/mmap-go"
	"github.com/nlpodyssey/safetensors"
	"golang.org/x/sys/unix"
)

// A safetensors file holds the length of a JSON header, the header, and data.
const (
	lengthBytes    = 8
	maxHeaderBytes = 100_000_000
)

// shard is one mapped safetensors file.
type shard struct {
	path string
	data mmap.MMap
}

func mapShard(path string) (*shard, error) {
	f, _, err := openFile(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	data, err := mmap.Map(f, mmap.RDONLY, 0)
	if err != nil {
		return nil, fmt.Errorf("%s: cannot map the file into memory: %w", path, err)
	}
	return &shard{path: path, data: data}, nil
}

func (s *shard) tensors() ([]Tensor, error) {
	headerBytes, header, err := safetensors.ReadMetadata(s.data)
	if err != nil {
		return nil, diagnose(s.data, err)
	}
	var tensors []Tensor
	for name, info := range header.Tensors() {
		from, to := lengthBytes+headerBytes+info.DataOffsets[0], lengthBytes+headerBytes+info.DataOffsets[1]
		// The library's check of the file's length can overflow.
		if from > to || to > uint64(len(s.data)) {
			return nil, fmt.Errorf("tensor %q lies outside the file", name)
		}
		tensors = append(tensors, Tensor{name: name, shard: s, dtype: info.DType, shape: info.Shape, from: int(from), to: int(to)})
	}
	return tensors, nil
}

// release drops the pages of bytes from to to-1 from the process's memory. A
// later read maps them again, so a page shared with a neighbour may go too.
func (s *shard) release(from, to int) {
	from -= from % os.Getpagesize()
	_ = unix.Madvise(s.data[from:to], unix.MADV_DONTNEED) // Only advice: Close frees them anyway.
}

// diagnose says why the safetensors library turned data down.
func diagnose(data []byte, cause error) error {
	size := uint64(len(data))
	switch {
	case bytes.HasPrefix(data, []byte(lfsMagic)):
		return errLFS
	case bytes.HasPrefix(data, []byte(ggufMagic)):
		return errGGUF
	case size <= lengthBytes:
		return fmt.Errorf("truncated at %d bytes, before its header; download it again", size)
	}
	headerBytes := binary.LittleEndian.Uint64(data)
	if headerBytes > maxHeaderBytes || data[lengthBytes] != '{' {
		return fmt.Errorf("not a safetensors file: it begins with %q", data[:min(size, 16)])
	}
	start := lengthBytes + headerBytes
	if start > size {
		return fmt.Errorf("truncated at %d bytes, within its header; download it again", size)
	}
	var header safetensors.Metadata
	if err := json.Unmarshal(data[lengthBytes:start], &header); err != nil {
		return fmt.Errorf("unreadable safetensors header: %w", err)
	}
	want := start
	for _, info := range header.Tensors() {
		want = max(want, start+info.DataOffsets[1])
	}
	switch {
	case size < want:
		return fmt.Errorf("truncated: it has %d of %d bytes; download it again", size, want)
	case size > want:
		return fmt.Errorf("it has %d bytes, but its header accounts for %d; download it again", size, want)
	}
	return fmt.Errorf("corrupt safetensors header: %w", cause)
}

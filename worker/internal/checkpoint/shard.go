package checkpoint

import (
	"bytes"
	"fmt"

	"github.com/edsrzf/mmap-go"
	"golang.org/x/sys/unix"

	"github.com/belay-engine/belay/internal/gguf"
	"github.com/belay-engine/belay/internal/safetensors"
)

// shard is one mapped file.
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
	switch {
	case bytes.HasPrefix(s.data, []byte(lfsMagic)):
		return nil, errLFS
	case bytes.HasPrefix(s.data, []byte(gguf.Magic)):
		return nil, errGGUF
	}
	entries, err := safetensors.ReadHeader(bytes.NewReader(s.data), int64(len(s.data)))
	if err != nil {
		return nil, err
	}
	tensors := make([]Tensor, len(entries))
	for i, e := range entries {
		tensors[i] = Tensor{name: e.Name, shard: s, dtype: e.DType, shape: e.Shape, from: int(e.Start), to: int(e.End)}
	}
	return tensors, nil
}

// release drops the pages of bytes from to to-1 from the process's memory. Reading a byte
// can map a whole huge page round it, so those go too, or a neighbour that was released
// earlier would stay. A later read maps them again.
func (s *shard) release(from, to int) {
	const hugePage = 2 << 20
	from, to = max(from&^(hugePage-1)-hugePage, 0), min(to+hugePage, len(s.data))
	_ = unix.Madvise(s.data[from:to], unix.MADV_DONTNEED) // Only advice: Close frees them anyway.
}

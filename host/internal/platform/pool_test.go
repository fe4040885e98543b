package platform

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/belay-engine/belay/plugin"
)

// A block has 16 tokens and takes 100 bytes.
func TestThePoolIsCountedInWholeBlocks(t *testing.T) {
	for name, c := range map[string]struct {
		cfg       plugin.Config
		available int64
		want      int
		err       string
	}{
		"all that is available": {available: 1099, want: 10},
		"given bytes":           {cfg: plugin.Config{KVCacheBytes: 599}, available: 1000, want: 5},
		"bytes rounded down":    {cfg: plugin.Config{KVCacheBytes: 599}, available: 500, want: 5},
		"blocks beat bytes":     {cfg: plugin.Config{NumBlocks: 10, KVCacheBytes: 5000}, available: 1000, want: 10},
		"slots fit in an int32": {available: 1 << 40, want: 1<<27 - 2},
		"too many blocks":       {cfg: plugin.Config{NumBlocks: 11}, available: 1000, err: "is 11, but the device has room for 10 KV blocks"},
		"too many bytes":        {cfg: plugin.Config{KVCacheBytes: 1100}, available: 1000, err: "is 1100, but the device has room for 1000"},
		"too few bytes":         {cfg: plugin.Config{KVCacheBytes: 99}, available: 99, err: "one KV block of 100 bytes. Raise --kv-cache-memory-bytes (now 99)"},
		"no room":               {cfg: plugin.Config{MemoryUtilization: 0.5}, available: -1, err: "Raise --gpu-memory-utilization (now 0.5)"},
	} {
		c.cfg.BlockSize = 16
		got, err := countBlocks(c.cfg, c.available, 100)
		if c.err != "" {
			assert.ErrorContains(t, err, c.err, name)
		} else if assert.NoError(t, err, name) {
			assert.Equal(t, c.want, got, name)
		}
	}
}

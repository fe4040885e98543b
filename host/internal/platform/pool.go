package platform

import (
	"fmt"
	"math"

	"github.com/belay-engine/belay/plugin"
)

// countBlocks sizes the KV pool, given the bytes that the plugin has for it.
func countBlocks(cfg plugin.Config, available, blockBytes int64) (int, error) {
	// A slot number is an int32.
	room := min(max(available, 0)/blockBytes, int64(math.MaxInt32/cfg.BlockSize-1))
	blocks := room
	switch {
	case int64(cfg.NumBlocks) > room:
		return 0, fmt.Errorf("--num-gpu-blocks-override is %d, but the device has room for %d KV blocks. Lower it, or free some of the device's memory", cfg.NumBlocks, room)
	case cfg.NumBlocks > 0:
		blocks = int64(cfg.NumBlocks)
	case cfg.KVCacheBytes/blockBytes > room:
		return 0, fmt.Errorf("--kv-cache-memory-bytes is %d, but the device has room for %d. Lower it, or free some of the device's memory", cfg.KVCacheBytes, room*blockBytes)
	case cfg.KVCacheBytes > 0:
		blocks = cfg.KVCacheBytes / blockBytes
	}
	if blocks == 0 {
		return 0, fmt.Errorf("too little memory for one KV block of %d bytes. Raise %s", blockBytes, PoolFlag(cfg))
	}
	return int(blocks), nil
}

// PoolFlag names the flag that sizes the KV pool under cfg, with its value.
func PoolFlag(cfg plugin.Config) string {
	switch {
	case cfg.NumBlocks > 0:
		return fmt.Sprintf("--num-gpu-blocks-override (now %d)", cfg.NumBlocks)
	case cfg.KVCacheBytes > 0:
		return fmt.Sprintf("--kv-cache-memory-bytes (now %d)", cfg.KVCacheBytes)
	case cfg.MemoryUtilization > 0:
		return fmt.Sprintf("--gpu-memory-utilization (now %g)", cfg.MemoryUtilization)
	}
	return "--gpu-memory-utilization"
}

// fitContext bounds the context by so many blocks, since a longer request would
// wait for ever. It reports false if that is less than the user asked for.
func (s Setup) fitContext(cfg *plugin.Config, blocks int) bool {
	cfg.MaxModelLen = min(cfg.MaxModelLen, blocks*cfg.BlockSize)
	return cfg.MaxModelLen >= s.asked.MaxModelLen
}

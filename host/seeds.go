package host

import (
	"math/rand/v2"
	"sync"
)

// seedSource gives a seed to each request that has none.
type seedSource struct {
	mu  sync.Mutex
	rng *rand.PCG
}

func newSeedSource(seed *int64) *seedSource {
	if seed == nil {
		return &seedSource{rng: rand.NewPCG(rand.Uint64(), rand.Uint64())}
	}
	return &seedSource{rng: rand.NewPCG(uint64(*seed), 0)}
}

func (s *seedSource) pick(own *int64) uint64 {
	if own != nil {
		return uint64(*own)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.rng.Uint64()
}

package main

import (
	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// backend is the [attention.Backend]. It leaves the arithmetic to
// [attention.Reference], where a real one launches its kernels.
type backend struct {
	dev  *dev
	spec attention.Spec
}

func newBackend(d *dev, spec attention.Spec, _ plugin.Config) (attention.Backend, error) {
	return backend{d, spec}, nil
}

// pageLen counts the keys' and the values' elements in one block of one layer.
func (b backend) pageLen() int { return 2 * b.spec.BlockSize * b.spec.KVHeads * b.spec.HeadSize }

func (b backend) Layout() attention.Layout {
	return attention.Layout{PageBytes: 4 * int64(b.pageLen())}
}

func (b backend) NewCache(numBlocks int) (attention.Cache, error) {
	if err := b.dev.reserve(numBlocks * b.pageLen()); err != nil {
		return nil, err
	}
	return attention.NewReference(b.spec, numBlocks), nil
}

// Plan is where a real backend picks a kernel for common.State, once for all layers.
func (backend) Plan(common *attention.CommonMetadata) attention.Metadata { return common }

func (backend) Forward(out, q, k, v device.Tensor, cache attention.Cache, step attention.Metadata) {
	cache.(*attention.Reference).Forward(values(out), values(q), values(k), values(v), step.(*attention.CommonMetadata))
}

package conformance

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/belay-engine/belay/plugin"
)

// offer is Configure, except that it returns a refusal.
func (d *driver) offer(cfg plugin.Config) (setup plugin.Setup, refusal error) {
	d.must(call{"Configure", func(ctx context.Context) (err error) {
		if setup, err = d.client.Configure(ctx, cfg); errors.Is(err, plugin.ErrRefused) {
			refusal, err = err, nil
		}
		return err
	}})
	return setup, refusal
}

// offerContext returns the context that a plugin allows: cfg's, or else its own choice.
func (d *driver) offerContext(cfg plugin.Config) (int, error) {
	setup, refusal := d.offer(cfg)
	if refusal != nil {
		cfg.MaxModelLen = 0
		setup, refusal = d.offer(cfg)
	}
	return setup.Config.MaxModelLen, refusal
}

// negotiate sets the finest type in which the plugin takes a model whose attention is
// not ordinary, and the context that it allows. It skips the check if there is no such
// type, or if a window cannot slide.
func (d *driver) negotiate(cfg *plugin.Config, plainHost bool) {
	var refusal error
	var length int
	for _, dtype := range dtypes() {
		if slices.Contains(d.description.DTypes, dtype) {
			cfg.DType = dtype
			if length, refusal = d.offerContext(*cfg); refusal == nil {
				break
			}
		}
	}
	switch {
	case refusal != nil:
		d.skipf("the plugin refuses the model: %v", refusal)
	case plainHost:
		length = d.dropCapabilities(cfg)
	case length < cfg.MaxModelLen && length <= int(d.model.SlidingWindow):
		d.skipf("the plugin does not slide a window, and cuts the context to %d tokens", length)
	}
	cfg.MaxModelLen = length
}

// dropCapabilities returns the context that the plugin allows a host without any. A
// model with one kind of layer must run. A refusal of any other ends the check.
func (d *driver) dropCapabilities(cfg *plugin.Config) int {
	cfg.HostCapabilities = nil
	length, refusal := d.offerContext(*cfg)
	if refusal == nil {
		return length
	}
	d.require(d.model.StateLayers() > 0 || d.model.WindowLayers()%d.model.Layers > 0,
		"the model needs no more than one group of full attention, but is refused to a host without %s: %v", plugin.CacheGroups, refusal)
	d.require(strings.Contains(refusal.Error(), d.model.Architectures[0]) || strings.Contains(refusal.Error(), string(plugin.CacheGroups)),
		"a refusal must name %s or %s, but says: %v", d.model.Architectures[0], plugin.CacheGroups, refusal)
	d.end(Passed, "refused by name")
	return 0
}

// checkGroups holds the cache groups to the model's layers. A plugin may keep a window's
// keys in a group of full attention.
func (d *driver) checkGroups(groups []plugin.CacheGroup) {
	m, layers := d.model, map[plugin.CacheKind]int{}
	for _, g := range groups {
		layers[g.Kind] += g.Layers
		d.require(g.Layers > 0 && g.BlockSize == d.config.BlockSize && g.PageBytes > 0,
			"LoadModel reports the cache group %+v, which needs layers, PageBytes, and blocks of %d tokens", g, d.config.BlockSize)
		d.require(g.Kind != plugin.SlidingWindow || g.Window == int(m.SlidingWindow),
			"LoadModel reports a window of %d tokens, but the model's is %d, a token itself included", g.Window, m.SlidingWindow)
	}
	if m.IsEncoder() {
		d.require(len(groups) == 0, "LoadModel reports the cache groups %+v, but an encoder has none", groups)
		return
	}
	if d.config.Draft.Method != "" {
		d.require(len(groups) == 2 && groups[0].Layers == m.Layers && layers[plugin.FullAttention] == 2*m.Layers,
			"LoadModel reports the cache groups %+v, not one of %d full-attention layers for the model and one for its drafter", groups, m.Layers)
		return
	}
	if m.Ordinary() || !d.hostHasGroups {
		d.require(len(groups) == 1 && layers[plugin.FullAttention] == m.Layers,
			"LoadModel reports the cache groups %+v, not one of %d full-attention layers", groups, m.Layers)
	}
	d.require(layers[plugin.RecurrentState] == m.StateLayers() && layers[plugin.SlidingWindow] <= m.WindowLayers() &&
		layers[plugin.FullAttention]+layers[plugin.SlidingWindow] == m.Layers-m.StateLayers(),
		"LoadModel reports the cache groups %+v, but of the model's %d layers %d have a window and %d a state",
		groups, m.Layers, m.WindowLayers(), m.StateLayers())
}

// keepLimits checks a worker's limits. The suite holds every group to the lowest.
func (d *driver) keepLimits(limits plugin.Limits) {
	if len(d.pools) == 0 {
		return
	}
	bounds, c := []int{limits.MaxBlocksPerStep}, d.config
	if len(limits.GroupMaxBlocks) > 0 {
		bounds = limits.GroupMaxBlocks
		d.require(len(bounds) == len(d.pools), "GroupMaxBlocks is %v, but there are %d cache groups", bounds, len(d.pools))
	}
	for g, most := range bounds {
		need := d.pools[g].PeakBlocks(c.MaxModelLen, c.MaxNumBatchedTokens)
		d.require(most == 0 || most >= need, "MaxBlocksPerStep is %d, but one request may read %d", most, need)
		if most > 0 && (d.maxBlocksPerStep == 0 || most < d.maxBlocksPerStep) {
			d.maxBlocksPerStep = most
		}
	}
}

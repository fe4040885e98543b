package platform

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host/internal/kvcache"
	"github.com/belay-engine/belay/plugin"
)

func TestGroupsThatTheHostCannotScheduleAreRefusedByName(t *testing.T) {
	type groups = []kvcache.Group
	offered := plugin.Config{HostCapabilities: []plugin.Capability{plugin.CacheGroups}}
	narrow, unknown, closed := offered, full(1), window(1)
	narrow.StateDType, unknown.Kind, closed.Window = plugin.BFloat16, "ring", 0
	for _, c := range []struct {
		asked  plugin.Config
		groups groups
		want   string
	}{
		{plugin.Config{}, groups{{CacheGroup: full(1)}}, ""},
		{offered, groups{{CacheGroup: state(1)}, {CacheGroup: window(1)}}, ""},
		{narrow, groups{{CacheGroup: full(1)}}, ""},
		{offered, nil, "no KV cache group"},
		{offered, groups{{CacheGroup: unknown}}, "Kind:ring"},
		{offered, groups{{CacheGroup: closed}}, "Window:0"},
		{offered, groups{{CacheGroup: full(0)}}, "PageBytes:0"},
		{plugin.Config{}, groups{{CacheGroup: window(1)}}, "of kind sliding_window, but its host API revision carries only one"},
		{plugin.Config{}, groups{{CacheGroup: full(1)}, {CacheGroup: full(1)}}, "wants 2 KV cache groups"},
		{narrow, groups{{CacheGroup: state(1)}}, "--mamba-ssm-cache-dtype is bfloat16"},
	} {
		err := Setup{asked: c.asked}.checkGroups(&Layout{Config: plugin.Config{BlockSize: 16}, Groups: c.groups})
		if c.want == "" {
			assert.NoError(t, err)
		} else {
			assert.ErrorContains(t, err, c.want)
		}
	}
}

func TestAStepsLimitBoundsTheContextOnlyBelowAGroupsPeak(t *testing.T) {
	for context, limits := range map[int][]int{1600: {0, 7}, 6 * 16: {0, 6}, 50 * 16: {50, 7}} {
		l, err := sized(plugin.Config{}, 1<<20, full(1), window(1))
		require.NoError(t, err)
		require.NoError(t, Setup{}.applyLimits(&l, plugin.Limits{GroupMaxBlocks: limits}))
		assert.Equal(t, context, l.Config.MaxModelLen)
		assert.Equal(t, limits[1], l.Groups[1].MaxRefs)
	}
}

package models

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"

	"github.com/belay-engine/belay/internal/configjson"
	"github.com/belay-engine/belay/plugin/device"
)

// router returns the rule that most families have: the best topK of the experts,
// whose weights add up to 1.
func router(scoring device.Scoring, experts, topK int) device.Routing {
	return device.Routing{Experts: experts, TopK: topK, Scoring: scoring, Groups: 1, TopGroups: 1, Normalize: true, Scale: 1}
}

// readRouter sets the file's keys over the defaults in r. The counts of experts are
// always free. Of the other keys only those named are, and the rest must agree with r.
func (f configFile) readRouter(r *device.Routing, free ...string) error {
	fixed := settings{
		"scoring_func": r.Scoring, "norm_topk_prob": r.Normalize, "routed_scaling_factor": r.Scale,
		"n_group": r.Groups, "topk_group": r.TopGroups, "topk_method": "greedy", "use_routing_bias": false,
	}
	if r.Scoring == device.Sigmoid {
		fixed["topk_method"], fixed["use_routing_bias"] = "noaux_tc", true
	}
	known := slices.AppendSeq([]string{"n_routed_experts"}, maps.Keys(fixed))
	maps.DeleteFunc(fixed, func(key string, _ any) bool { return slices.Contains(free, key) })

	c := routerConfig{TopK: r.TopK, Groups: r.Groups, TopGroups: r.TopGroups, Normalize: r.Normalize, Scale: r.Scale}
	if err := cmp.Or(configjson.Unmarshal(f, &c), f.require(fixed), f.checkRouterKeys(known)); err != nil {
		return err
	}
	r.TopK, r.Groups, r.TopGroups, r.Normalize, r.Scale = c.TopK, c.Groups, c.TopGroups, c.Normalize, c.Scale
	if err := c.resolveExperts(r); err != nil {
		return err
	}
	return checkRouting(*r)
}

type routerConfig struct {
	// These three are spellings of one number.
	Experts       *int `json:"num_experts"`
	LocalExperts  *int `json:"num_local_experts"`
	RoutedExperts *int `json:"n_routed_experts"`

	TopK      int     `json:"num_experts_per_tok"`
	Groups    int     `json:"n_group"`
	TopGroups int     `json:"topk_group"`
	Normalize bool    `json:"norm_topk_prob"`
	Scale     float32 `json:"routed_scaling_factor"`
}

func (c *routerConfig) resolveExperts(r *device.Routing) error {
	given := ""
	for _, spelling := range []struct {
		key string
		n   *int
	}{{"num_experts", c.Experts}, {"num_local_experts", c.LocalExperts}, {"n_routed_experts", c.RoutedExperts}} {
		if spelling.n == nil {
			continue
		}
		if given != "" && *spelling.n != r.Experts {
			return fmt.Errorf("%s is %d, but %s is %d, and both count the experts", given, r.Experts, spelling.key, *spelling.n)
		}
		given, r.Experts = cmp.Or(given, spelling.key), *spelling.n
	}
	return checkSize(given, r.Experts, maxCount)
}

func checkRouting(r device.Routing) error {
	if err := cmp.Or(checkSize("n_group", r.Groups, r.Experts), checkSize("topk_group", r.TopGroups, r.Groups)); err != nil {
		return err
	}
	if r.Groups > 1 && (r.Experts%r.Groups != 0 || r.Experts < 2*r.Groups) {
		return fmt.Errorf("n_group is %d, but must divide the %d experts into equal groups of two or more", r.Groups, r.Experts)
	}
	return cmp.Or(
		checkSize("num_experts_per_tok", r.TopK, r.Experts/r.Groups*r.TopGroups),
		checkFactor("routed_scaling_factor", r.Scale),
	)
}

var (
	routerKey = regexp.MustCompile(`(^|_)(router|routed|routing|topk|score|scoring)(_|$)`)
	// otherKey matches those among them that are for training, a type, or an indexer.
	otherKey = regexp.MustCompile(`loss|jitter|^output_router_logits$|dtype$|^index`)
)

// checkRouterKeys refuses a key that by its name is the router's, and is not known.
// It comes from other code than transformers', and would change the choice of experts.
func (f configFile) checkRouterKeys(known []string) error {
	var all settings
	if err := configjson.Unmarshal(f, &all); err != nil {
		return err
	}
	for _, key := range slices.Sorted(maps.Keys(all)) {
		if all[key] != nil && routerKey.MatchString(key) && !otherKey.MatchString(key) && !slices.Contains(known, key) {
			return fmt.Errorf(`the router setting %q is not supported; if the model runs without it, pass --hf-overrides '{%[1]q: null}'`, key)
		}
	}
	return nil
}

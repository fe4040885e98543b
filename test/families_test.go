//go:build linux && cgo

package test

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/internal/testing/fixture"
)

// expertModels has a fixture of each family of mixtures of experts.
var expertModels = []string{"qwen3-moe", "qwen2-moe", "mixtral", "glm4-moe", "minimax-m2", "granite-moe"}

// mixerModels has the fixtures of window, latent, sparse and linear attention.
var mixerModels = []string{
	"mistral-window", "qwen2-window", "gemma3", "gemma3-vision", "gpt-oss", "gpt-oss-mxfp4",
	"deepseek-v2", "deepseek-v3", "deepseek-v3-fp8", "deepseek-v32", "glm5", "qwen3-next", "qwen3.5", "qwen3.5-moe",
}

// cannReleases lists those that the stand-in plays.
var cannReleases = []string{"8.5.0", "9.1.0"}

// bfloat16Bound is the largest mean error allowed to a device that computes in bfloat16.
func bfloat16Bound(m fixture.Model) float64 { return 2 * m.BF16Mean }

func inFloat32() host.Config { return host.Config{Device: "cpu", DType: "float32", MaxNumSeqs: 4} }

func onStandIn(devices int, expertParallel bool) host.Config {
	return host.Config{
		Device: "ascend", DType: "bfloat16", MaxNumSeqs: 4, MaxModelLen: 256, NumBlocks: 16,
		TensorParallelSize: devices, ExpertParallel: expertParallel,
	}
}

func matchOnStandIn(t *testing.T, cfg host.Config, m fixture.Model) {
	d := wholeDeviation(t, cfg, m)
	assert.LessOrEqual(t, d.mean(), bfloat16Bound(m))
	if !m.HasExperts {
		assert.LessOrEqual(t, d.worst, bfloat16Tolerance.worst)
	}
}

// TestCPUMatchesTransformers has each fixture as it is stored.
func TestTheOtherSpellingAndLayoutMatchTransformers(t *testing.T) {
	for _, m := range fixture.Models(t) {
		if respelled, fused := m.Respell(t), m.FuseExperts(t); respelled || fused {
			t.Run(m.Name, func(t *testing.T) {
				t.Parallel()
				matchModel(t, inFloat32(), m, float32Tolerance)
			})
		}
	}
}

func TestEachFamilyMatchesTransformersOnTheStandIn(t *testing.T) {
	useStandIn(t)
	quick := []string{
		"qwen3-moe/1", "qwen2-moe/2", "mixtral/2/experts", "glm4-moe/4/experts", "minimax-m2/4", "granite-moe/1",
		"granite/2", "phi3/1", "phi4-mini/2",
	}
	run := func(name string, devices int, expertParallel bool) {
		label := fmt.Sprint(name, "/", devices)
		if expertParallel {
			label += "/experts"
		}
		if testing.Short() && !slices.Contains(quick, label) {
			return
		}
		t.Run(label, func(t *testing.T) {
			t.Parallel()
			matchOnStandIn(t, onStandIn(devices, expertParallel), fixture.Load(t, name))
		})
	}
	for _, devices := range []int{1, 2, 4} {
		for _, name := range expertModels {
			run(name, devices, false)
			run(name, devices, true)
		}
		run("granite", devices, false)
		run("phi4-mini", devices, false)
		if devices <= 2 { // It has two heads.
			run("phi3", devices, false)
		}
	}
}

// deployment is a way to run a model on the stand-in.
type deployment struct {
	devices               int
	expertParallel, eager bool
}

func (d deployment) String() string {
	label := fmt.Sprint(d.devices)
	if d.expertParallel {
		label += "/experts"
	}
	if d.eager {
		return label + "/eager"
	}
	return label + "/graphs"
}

func (d deployment) config() host.Config {
	cfg := onStandIn(d.devices, d.expertParallel)
	cfg.EnforceEager = d.eager
	return cfg
}

// deployments lists all that differ for the model.
func deployments(m fixture.Model) (all []deployment) {
	for _, devices := range []int{1, 2, 4} {
		for _, eager := range []bool{false, true} {
			all = append(all, deployment{devices, false, eager})
			if m.HasExperts && devices > 1 {
				all = append(all, deployment{devices, true, eager})
			}
		}
	}
	return all
}

// inEachRelease runs a subtest for each release, whose own subtests may be parallel.
func inEachRelease(t *testing.T, test func(t *testing.T, release string)) {
	useStandIn(t)
	for _, release := range cannReleases {
		t.Run(release, func(t *testing.T) {
			t.Setenv("BELAY_SIM_VERSION", release)
			test(t, release)
		})
	}
}

func TestEachKindOfAttentionMatchesTransformersOnTheStandIn(t *testing.T) {
	quick := map[string]string{
		"gemma3": "8.5.0/1/graphs", "gpt-oss": "9.1.0/2/experts/graphs", "deepseek-v3": "8.5.0/2/eager",
		"glm5": "9.1.0/1/graphs", "qwen3.5-moe": "9.1.0/1/graphs",
	}
	inEachRelease(t, func(t *testing.T, release string) {
		for model, name := range mixerModels {
			if testing.Short() && !strings.HasPrefix(quick[name], release) {
				continue
			}
			m := fixture.Load(t, name)
			for i, d := range deployments(m) {
				// The releases take turns, so that each gets half of a model's deployments.
				wanted := cannReleases[(model+i+i/2)%len(cannReleases)] == release
				if testing.Short() {
					wanted = quick[name] == release+"/"+d.String()
				}
				if !wanted {
					continue
				}
				t.Run(name+"/"+d.String(), func(t *testing.T) {
					t.Parallel()
					matchOnStandIn(t, d.config(), m)
				})
			}
		}
	})
}

func TestSparseAttentionMatchesTransformersPastItsChoiceOnTheStandIn(t *testing.T) {
	if testing.Short() {
		t.Skip("a prompt of 2,400 tokens takes seconds")
	}
	ways := map[string]map[string][]deployment{
		"8.5.0": {"deepseek-v32": {{1, false, false}, {4, true, true}}, "glm5": {{2, true, false}}},
		"9.1.0": {"deepseek-v32": {{2, false, false}}, "glm5": {{1, false, true}, {4, false, false}}},
	}
	inEachRelease(t, func(t *testing.T, release string) {
		for name, all := range ways[release] {
			m := fixture.Load(t, name).PastTopK(t)
			for _, d := range all {
				t.Run(name+"/"+d.String(), func(t *testing.T) {
					t.Parallel()
					cfg := d.config()
					cfg.Model, cfg.MaxModelLen, cfg.NumBlocks = m.Dir, 2560, 24
					engine := start(t, cfg)
					var prefill deviation
					prefill.add(t, m.Prompts[0].Logprobs, scoreOn(t, engine, m.Prompts)[0].PromptLogprobs[m.IndexTopK:])
					decode := decodeDeviation(t, engine, m.Prompts)
					mean := (prefill.sum + decode.sum) / float64(prefill.count+decode.count)
					t.Logf("mean %.2g, which is %.2f times transformers' in bfloat16", mean, mean/m.BF16Mean)
					assert.LessOrEqual(t, mean, bfloat16Bound(m))
				})
			}
		}
	})
}

// The paged operator has no band, so a window reaches it as a mask.
func TestPagedDecodeKeepsToAWindow(t *testing.T) {
	names := []string{"mistral-window", "mistral-head16", "qwen2-window", "gemma3"}
	if testing.Short() {
		names = names[:1]
	}
	useStandIn(t)
	for _, name := range names {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cfg := onStandIn(1, false)
			cfg.AdditionalConfig = `{"decode_attention": "paged"}`
			matchTransformers(t, cfg, name, bfloat16Tolerance)
		})
	}
}

// A rank reads other bytes of a fused tensor than of single experts.
func TestFusedExpertsDivideAmongDevices(t *testing.T) {
	useStandIn(t)
	for _, expertParallel := range []bool{false, true} {
		t.Run(fmt.Sprint("expert parallelism ", expertParallel), func(t *testing.T) {
			t.Parallel()
			m := fixture.Load(t, "qwen3-moe")
			require.True(t, m.FuseExperts(t))
			matchOnStandIn(t, onStandIn(2, expertParallel), m)
		})
	}
}

func TestExpertsRunWithoutGraphsAndInFloat16(t *testing.T) {
	useStandIn(t)
	cfg := onStandIn(2, true)
	cfg.DType, cfg.EnforceEager = "float16", true
	matchOnStandIn(t, cfg, fixture.Load(t, "glm4-moe"))
}

func TestHeadSizesThatCANNLacksArePadded(t *testing.T) {
	useStandIn(t)
	// Each is on as many devices as divide its sizes.
	for name, devices := range map[string]int{"llama-odd": 1, "qwen3-mixed": 1, "mistral-head12": 1, "mistral-head16": 2} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cfg := onStandIn(devices, false)
			cfg.MaxModelLen = 0 // One has a window that is shorter.
			matchTransformers(t, cfg, name, bfloat16Tolerance)
		})
	}
}

func TestEachFaultInTheExpertsFailsTheBounds(t *testing.T) {
	useStandIn(t)
	for _, mutation := range fixture.ExpertMutations() {
		applied := 0
		for _, name := range expertModels {
			m := fixture.Load(t, name)
			if !mutation.Apply(t, m) {
				continue
			}
			configs := []host.Config{inFloat32()}
			// CANN always normalises sigmoid scores, so GLM without that is refused there.
			refused := name == "glm4-moe" && m.Config(t)["norm_topk_prob"] == false
			if !refused {
				if applied++; applied == 1 || !testing.Short() {
					configs = append(configs, onStandIn(1, false))
				}
			}
			for _, cfg := range configs {
				t.Run(mutation.Name+"/"+name+"/"+cfg.Device, func(t *testing.T) {
					t.Parallel()
					d := wholeDeviation(t, cfg, m)
					assert.Greater(t, d.mean(), bfloat16Bound(m))
				})
			}
		}
		assert.Positive(t, applied, mutation.Name)
	}
}

// An engine that ignored one of these settings would compute with the value here.
func TestEachSettingMattersMoreThanRounding(t *testing.T) {
	cases := []struct {
		name   string
		config map[string]any
	}{
		{"glm4-moe", map[string]any{"n_group": 1, "topk_group": 1}},
		{"glm4-moe", map[string]any{"routed_scaling_factor": 1}},
		{"glm4-moe", map[string]any{"partial_rotary_factor": 1}},
		{"minimax-m2", map[string]any{"rotary_dim": 64}},
		{"mixtral", map[string]any{"rope_theta": 1e4}},
		{"granite", map[string]any{"embedding_multiplier": 1}},
		{"granite", map[string]any{"residual_multiplier": 1}},
		{"granite", map[string]any{"attention_multiplier": 0.25}},
		{"granite", map[string]any{"logits_scaling": 1}},
		{"granite-moe", map[string]any{"embedding_multiplier": 1}},
		{"granite-moe", map[string]any{"residual_multiplier": 1}},
		{"granite-moe", map[string]any{"attention_multiplier": 0.125}},
		{"granite-moe", map[string]any{"logits_scaling": 1}},
		{"phi3", map[string]any{"rope_scaling": nil}},
	}
	if testing.Short() {
		cases = cases[:1]
	}
	for _, c := range cases {
		t.Run(fmt.Sprint(c.name, "/", c.config), func(t *testing.T) {
			t.Parallel()
			m := fixture.Load(t, c.name)
			m.SetConfig(t, c.config)
			d := wholeDeviation(t, inFloat32(), m)
			assert.Greater(t, d.mean(), bfloat16Bound(m))
		})
	}
}

// The fixture's values are those of the short factors, and "phi3" has those of the long.
func TestTheContextLengthChoosesLongRoPEsFactors(t *testing.T) {
	t.Parallel()
	m := fixture.Load(t, "phi4-mini")
	m.EditConfig(t, func(config map[string]any) {
		// As in the published models, the factor of 32 is now the ratio of the two lengths.
		delete(config["rope_parameters"].(map[string]any), "factor")
		config["max_position_embeddings"] = 32 * 4096
	})
	cfg := inFloat32()
	cfg.MaxModelLen = 4096
	matchModel(t, cfg, m, float32Tolerance)
	cfg.MaxModelLen++
	long := wholeDeviation(t, cfg, m)
	assert.Greater(t, long.mean(), bfloat16Bound(m))
}

func TestExpertParallelismSurvivesACrash(t *testing.T) {
	useStandIn(t)
	m, cfg := fixture.Load(t, "granite-moe"), onStandIn(2, true)
	cfg.Model, cfg.DisablePrefixCaching = m.Dir, true
	engine := start(t, cfg)
	want := scoreOn(t, engine, m.Prompts[:1])
	require.NoError(t, syscall.Kill(engine.Stats().PluginPID, syscall.SIGKILL))
	assert.Equal(t, bitsOf(want), bitsOf(scoreOn(t, engine, m.Prompts[:1])))
	assert.EqualValues(t, 1, engine.Stats().PluginRestarts)
}

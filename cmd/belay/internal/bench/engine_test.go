//go:build e2e && linux

package bench_test

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/cmd/belay/internal/bench"
	"github.com/belay-engine/belay/cpu"
	"github.com/belay-engine/belay/cpu/roofline"
	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/server"
)

const (
	model      = "HuggingFaceTB/SmolLM2-135M-Instruct"
	fourDrafts = `{"method": "ngram", "num_speculative_tokens": 4}`
	// pluginArg makes the test binary the CPU plugin.
	pluginArg = "platform-cpu"

	// Runs are short, so that the machine's speed is nearly the same for a pair.
	benchSteps = 48
	freePrompt = "Write a story about a lighthouse keeper."
	copyPrompt = `Correct the spelling mistakes in this text:

The town libary will close early on Tuesday so that workers can repair the roof above the reading room. ` +
		`Books that are due on that day may be returned through the slot beside the main door, and no fines will be charged. ` +
		`The story hour for childern moves to the school hall across the road, where parents are welcome to stay for tea. ` +
		`Normal opening hours resume the next morning at nine o'clock.`
)

func TestMain(m *testing.M) {
	if len(os.Args) > 1 && os.Args[1] == pluginArg {
		os.Args = slices.Delete(os.Args, 1, 2)
		server.Main(cpu.New("test"))
	}
	m.Run()
}

// startReal starts an engine on cfg's model, or by default on the small one.
func startReal(b *testing.B, cfg host.Config) *host.Engine {
	self, err := os.Executable()
	require.NoError(b, err)
	cfg.Model, cfg.Plugins.CPUCommand = cmp.Or(cfg.Model, model), []string{self, pluginArg}
	engine, err := host.New(b.Context(), cfg)
	require.NoError(b, err)
	b.Cleanup(func() { assert.NoError(b, engine.Close()) })
	return engine
}

// interleave runs two ways of decoding in turn, the first of a pair alternating.
// It reports the median of figure over the pairs, its quartiles, and base's rate.
func interleave(b *testing.B, unit string, figure func(base, other float64) float64, base, other func() (rate float64)) {
	base()
	other()
	var figures, rates []float64
	for b.Loop() {
		var baseRate, otherRate float64
		if len(figures)%2 == 0 {
			baseRate, otherRate = base(), other()
		} else {
			otherRate, baseRate = other(), base()
		}
		figures, rates = append(figures, figure(baseRate, otherRate)), append(rates, baseRate)
	}
	slices.Sort(figures)
	b.ReportMetric(bench.Summarize(figures).Median, unit)
	b.ReportMetric(figures[len(figures)/4], "q1")
	b.ReportMetric(figures[len(figures)-1-len(figures)/4], "q3")
	b.ReportMetric(bench.Summarize(rates).Median, "base-tokens/s")
	b.ReportMetric(0, "ns/op")
}

// percentSlower is the time that other adds to a token.
func percentSlower(base, other float64) float64 { return 100 * (base/other - 1) }

// decodeRate returns a function that runs the request and returns its decode rate.
func decodeRate(b *testing.B, engine *host.Engine, request host.Request) func() float64 {
	return func() float64 {
		rates, err := bench.Time(b.Context(), engine, request)
		require.NoError(b, err)
		return rates.Decode
	}
}

// greedyChat asks for a token and then at most that many more.
func greedyChat(content string, more int) host.Request {
	return host.Request{
		Prompt: host.Chat{Messages: []host.Message{{Role: "user", Content: content}}},
		Params: host.Params{Temperature: new(0.0), MaxTokens: 1 + more},
	}
}

// story is a greedy request for exactly benchSteps decode steps.
func story() host.Request {
	request := greedyChat(freePrompt, benchSteps)
	request.Params.IgnoreEOS = true
	return request
}

// BenchmarkDecodeAgainstBandwidth compares the bytes of weights that one stream
// reads in a second with the machine's limit.
func BenchmarkDecodeAgainstBandwidth(b *testing.B) {
	engine := startReal(b, host.Config{Device: "cpu"})
	cfg := engine.Info().Config
	cost, err := bench.CostOf(cfg, engine.Info().Model)
	require.NoError(b, err)
	limit := func() float64 {
		bandwidth, err := roofline.ReadBandwidth(cfg.Threads)
		require.NoError(b, err)
		return bandwidth / float64(cost.StepBytes)
	}
	share := func(rate, limit float64) float64 { return 100 * rate / limit }
	interleave(b, "%-of-bandwidth", share, decodeRate(b, engine, story()), limit)
}

// BenchmarkBusyProcess decodes on every core, alone and beside a process that
// never sleeps.
func BenchmarkBusyProcess(b *testing.B) {
	engine := startReal(b, host.Config{Device: "cpu"})
	alone := decodeRate(b, engine, story())
	interleave(b, "%-kept", func(alone, beside float64) float64 { return 100 * beside / alone }, alone, func() float64 {
		busy := exec.CommandContext(b.Context(), "sh", "-c", "while :; do :; done")
		require.NoError(b, busy.Start())
		rate := alone()
		require.NoError(b, busy.Process.Kill())
		require.ErrorContains(b, busy.Wait(), "killed")
		return rate
	})
}

// BenchmarkHostAndRPC compares the engine with a bare worker in this process, so
// the share includes what the host and gRPC take from the compute threads.
func BenchmarkHostAndRPC(b *testing.B) {
	for _, overlap := range []bool{false, true} {
		b.Run(fmt.Sprint("overlap=", overlap), func(b *testing.B) {
			engine := startReal(b, host.Config{Device: "cpu", AsyncScheduling: &overlap})
			request := story()
			prompt, err := engine.Tokenize(request.Prompt)
			require.NoError(b, err)
			share := func(bare, whole float64) float64 { return 100 * (1 - whole/bare) }
			interleave(b, "%-of-step", share, bareDecodeRate(b, engine.Info().Config, prompt), decodeRate(b, engine, request))
		})
	}
}

// bareDecodeRate is [decodeRate] with no host, and no other process.
func bareDecodeRate(b *testing.B, cfg plugin.Config, prompt []int32) func() float64 {
	worker, err := cpu.New("test").NewWorker(cfg)
	require.NoError(b, err)
	b.Cleanup(func() { assert.NoError(b, worker.Close()) })
	_, err = worker.LoadModel()
	require.NoError(b, err)
	_, err = worker.AvailableMemory()
	require.NoError(b, err)
	_, err = worker.InitCache(plugin.CacheConfig{
		NumBlocks: cfg.NumBlocks, BlockSizes: []int{cfg.BlockSize},
		MaxNumSeqs: cfg.MaxNumSeqs, MaxModelLen: cfg.MaxModelLen, MaxNumBatchedTokens: cfg.MaxNumBatchedTokens,
	})
	require.NoError(b, err)
	require.NoError(b, worker.WarmUp())

	var blocks []int32
	for len(blocks)*cfg.BlockSize < len(prompt)+benchSteps {
		blocks = append(blocks, int32(len(blocks)))
	}
	run := func(step plugin.Step) {
		require.NoError(b, worker.Execute(&step))
		_, err := worker.Sample(nil)
		require.NoError(b, err)
	}
	return func() float64 {
		run(plugin.Step{
			Finished: []plugin.RequestID{0},
			New:      []plugin.NewRequest{{Work: plugin.Work{NumScheduled: len(prompt)}, Prompt: prompt, Blocks: [][]int32{blocks}}},
		})
		start := time.Now()
		for i := range benchSteps {
			run(plugin.Step{Cached: []plugin.CachedRequest{{Work: plugin.Work{NumComputed: len(prompt) + i, NumScheduled: 1}, NumOutput: 1 + i}}})
		}
		return benchSteps / time.Since(start).Seconds()
	}
}

func BenchmarkSampling(b *testing.B) {
	engine := startReal(b, host.Config{Device: "cpu"})
	greedy, sampled := story(), story()
	sampled.Params.Temperature, sampled.Params.TopP = new(0.7), new(0.9)
	interleave(b, "%-slower", percentSlower, decodeRate(b, engine, greedy), decodeRate(b, engine, sampled))
}

func BenchmarkJSONSchema(b *testing.B) {
	engine := startReal(b, host.Config{Device: "cpu"})
	constrained := greedyChat("List three people as JSON, with the name, age, city and hobbies of each.", benchSteps)
	constrained.Params.Constraint = &host.Constraint{JSONSchema: json.RawMessage(`{
		"type": "array", "minItems": 3,
		"items": {
			"type": "object", "required": ["name", "age", "city", "hobbies"], "additionalProperties": false,
			"properties": {
				"name": {"type": "string"}, "age": {"type": "integer"}, "city": {"type": "string"},
				"hobbies": {"type": "array", "items": {"type": "string"}}
			}
		}
	}`)}
	free := constrained
	free.Params.Constraint, free.Params.IgnoreEOS = nil, true
	interleave(b, "%-slower", percentSlower, decodeRate(b, engine, free), decodeRate(b, engine, constrained))
}

func BenchmarkSpeculation(b *testing.B) {
	plain := startReal(b, host.Config{Device: "cpu"})
	drafting := startReal(b, host.Config{Device: "cpu", SpeculativeConfig: `{"method":"ngram","num_speculative_tokens":4}`})
	for _, c := range []struct {
		name, prompt, unit string
		figure             func(base, other float64) float64
		// The answer must contain these, or the model has not done as it was asked.
		want []string
	}{
		{"copy", copyPrompt, "x-faster", func(base, other float64) float64 { return other / base }, []string{"town library", "hour for children", "welcome to stay for tea"}},
		{"free", freePrompt, "%-slower", percentSlower, []string{"lighthouse"}},
	} {
		b.Run(c.name, func(b *testing.B) {
			request := greedyChat(c.prompt, 2*benchSteps)
			outputs, err := plain.Generate(b.Context(), request)
			require.NoError(b, err)
			for _, phrase := range c.want {
				require.Contains(b, outputs[0].Text, phrase)
			}
			before := drafting.Stats()
			interleave(b, c.unit, c.figure, decodeRate(b, plain, request), decodeRate(b, drafting, request))
			after := drafting.Stats()
			b.ReportMetric(float64(after.DraftTokens-before.DraftTokens)/float64(after.OutputTokens-before.OutputTokens), "drafts/token")
		})
	}
}

// BenchmarkCommand watches the real belay generate, from a warm page cache.
func BenchmarkCommand(b *testing.B) {
	belay := buildBelay(b)
	weights := loadedBytes(b, belay, model)
	b.Run("first-token", func(b *testing.B) {
		var times []float64
		for b.Loop() {
			start := time.Now()
			atFirstToken(b, belay, model, "What is the capital of France?", func(int) { times = append(times, time.Since(start).Seconds()) })
		}
		b.ReportMetric(bench.Summarize(times).Median, "s")
		b.ReportMetric(slices.Max(times), "worst-s")
		b.ReportMetric(0, "ns/op")
	})
	benchmarkMemory(b, belay, model, weights, 30*2*3*64*2) // Layers, K and V, heads, head size, float16.
}

func buildBelay(b *testing.B) string {
	belay := filepath.Join(b.TempDir(), "belay")
	build := exec.Command("go", "build", "-o", belay, "../..")
	build.Env, build.Stderr = append(os.Environ(), "CGO_ENABLED=0"), os.Stderr
	require.NoError(b, build.Run())
	return belay
}

// loadedBytes fetches a model, and returns the size of its weights as belay logs it.
func loadedBytes(b *testing.B, belay, model string) float64 {
	log, err := exec.Command(belay, "generate", model, "--prompt=Hi", "--max-tokens=1", "--log-level=info").CombinedOutput()
	require.NoError(b, err, "%s", log)
	match := regexp.MustCompile(`loaded the weights.* size="([\d.]+) ([MG])iB"`).FindStringSubmatch(string(log))
	require.NotNil(b, match, "%s", log)
	size, err := strconv.ParseFloat(match[1], 64)
	require.NoError(b, err)
	return size * map[string]float64{"M": 1 << 20, "G": 1 << 30}[match[2]]
}

// benchmarkMemory reports what belay generate keeps resident at its first token.
func benchmarkMemory(b *testing.B, belay, model string, weightBytes float64, kvBytesPerToken int) {
	// The longer prompt fills a step, which touches every activation buffer.
	for _, tokens := range []int{16, 2048} {
		b.Run(fmt.Sprintf("memory-%d-tokens", tokens), func(b *testing.B) {
			needed := weightBytes + float64(tokens*kvBytesPerToken)
			var hostRSS, pluginRSS, peak float64
			for b.Loop() {
				if peak > 0 {
					continue // Memory does not vary as time does, so one run is enough.
				}
				atFirstToken(b, belay, model, strings.Repeat(" the", tokens), func(pid int) {
					child, err := exec.Command("pgrep", "-P", strconv.Itoa(pid)).Output()
					require.NoError(b, err)
					hostPID, pluginPID := strconv.Itoa(pid), string(bytes.TrimSpace(child))
					hostRSS, pluginRSS = statusBytes(b, "VmRSS", hostPID), statusBytes(b, "VmRSS", pluginPID)
					peak = statusBytes(b, "VmHWM", hostPID, pluginPID)
				})
			}
			b.ReportMetric(hostRSS/1e6, "host-MB")
			b.ReportMetric(pluginRSS/1e6, "plugin-MB")
			b.ReportMetric((hostRSS+pluginRSS-needed)/1e6, "MB-over-weights+KV")
			b.ReportMetric((peak-needed)/1e6, "peak-MB-over")
			b.ReportMetric(0, "ns/op")
		})
	}
}

// atFirstToken starts belay generate, and calls observe once it has printed.
func atFirstToken(b *testing.B, belay, model, prompt string, observe func(pid int)) {
	var stderr bytes.Buffer
	cmd := exec.CommandContext(b.Context(), belay, "generate", model, "--temperature=0", "--ignore-eos", "--prompt", prompt)
	cmd.Stderr = &stderr
	stdout, err := cmd.StdoutPipe()
	require.NoError(b, err)
	require.NoError(b, cmd.Start())
	if _, err = stdout.Read(make([]byte, 1)); err == nil {
		observe(cmd.Process.Pid)
	}
	require.NoError(b, stdout.Close()) // The command ends at its next write.
	require.NoError(b, cmd.Wait(), &stderr)
}

// statusBytes sums a field of /proc/PID/status over the processes.
func statusBytes(b *testing.B, field string, pids ...string) (sum float64) {
	for _, pid := range pids {
		status, err := os.ReadFile("/proc/" + pid + "/status")
		require.NoError(b, err)
		found := regexp.MustCompile(field + `:\s*(\d+) kB`).FindSubmatch(status)
		require.NotNil(b, found, field)
		kilobytes, err := strconv.ParseFloat(string(found[1]), 64)
		require.NoError(b, err)
		sum += 1024 * kilobytes
	}
	return sum
}

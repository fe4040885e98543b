package client_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/client"
	"github.com/belay-engine/belay/plugin/server"
)

// roleEnv makes the test binary a plugin, or a host that starts one.
const roleEnv = "TEST_ROLE"

func TestMain(m *testing.M) {
	switch os.Getenv(roleEnv) {
	case "plugin":
		server.Main(&fake{})
	case "noisy plugin":
		printOnFD1("a constructor's line\n" + strings.Repeat("x", 200<<10) + "\nand half a line")
		server.Main(&fake{})
	case "old plugin":
		server.Main(&fake{}, server.Revisions(1, 2))
	case "host":
		hostMain()
	}
	goleak.VerifyTestMain(m)
}

// hostMain starts the plugin in its arguments, prints its id and waits to be killed.
func hostMain() {
	c, err := client.Start(context.Background(), client.Candidate{Path: os.Args[1], Args: os.Args[2:]}, options("plugin"))
	if err != nil {
		panic(err)
	}
	fmt.Println(c.PID())
	time.Sleep(time.Minute)
	os.Exit(1)
}

func printOnFD1(s string) {
	for rest := []byte(s); len(rest) > 0; {
		n, err := syscall.Write(1, rest)
		if err != nil {
			panic(err)
		}
		rest = rest[n:]
	}
}

// fake is a platform and its worker. A request's token is its id, and a step's
// first required capability is an order to misbehave.
type fake struct {
	goroutine string
	cfg       plugin.Config
	step      *plugin.Step
	executed  uint64
}

// onDevice crashes the plugin if a call comes on another goroutine than the first.
func (f *fake) onDevice() {
	stack := make([]byte, 64)
	header, _, _ := strings.Cut(string(stack[:runtime.Stack(stack, false)]), "\n")
	if f.goroutine == "" {
		f.goroutine = header
	}
	if header != f.goroutine || !strings.Contains(header, "locked to thread") {
		panic(fmt.Sprintf("called on %q, first on %q", header, f.goroutine))
	}
}

func (f *fake) Describe() plugin.Description {
	f.onDevice()
	return plugin.Description{Name: "fake", Version: "v1.2", Architectures: os.Environ()}
}

func (f *fake) Configure(cfg plugin.Config) (plugin.Setup, error) {
	f.onDevice()
	switch cfg.ModelDir {
	case "refuse":
		return plugin.Setup{}, plugin.Refuse("100%% of %s is wrong", "that")
	case "fail":
		return plugin.Setup{}, errors.New("no such chip \xff")
	case "hang":
		time.Sleep(time.Minute)
	}
	return plugin.Setup{Config: cfg}, nil
}

func (f *fake) NewWorker(cfg plugin.Config) (plugin.Worker, error) {
	f.onDevice()
	f.cfg = cfg
	return f, nil
}

func (f *fake) LoadModel() ([]plugin.CacheGroup, error) {
	f.onDevice()
	return []plugin.CacheGroup{{Kind: plugin.FullAttention, Layers: 2, BlockSize: 4, PageBytes: 64}}, nil
}

func (f *fake) AvailableMemory() (int64, error) { f.onDevice(); return 1 << 20, nil }

func (f *fake) InitCache(plugin.CacheConfig) (plugin.Limits, error) {
	f.onDevice()
	return plugin.Limits{}, nil
}

func (f *fake) WarmUp() error { f.onDevice(); return nil }

func (f *fake) Execute(step *plugin.Step) error {
	if len(step.Requires) > 0 {
		f.onDevice()
		if err := misbehave(step.Requires[0]); err != nil {
			return err
		}
	}
	f.step = step
	f.executed++
	return nil
}

func misbehave(order plugin.Capability) error {
	switch order {
	case "refuse":
		return plugin.Refuse("no such capability")
	case "fail":
		return errors.New("device fault 507011")
	case "panic":
		panic("index out of range")
	case "abort": // as abort() in a vendor's library does
		_ = syscall.Kill(os.Getpid(), syscall.SIGABRT)
		time.Sleep(time.Minute)
	case "exit":
		fmt.Fprintln(os.Stderr, "last words")
		os.Exit(7)
	case "hang":
		fmt.Fprintln(os.Stderr, "hanging")
		time.Sleep(time.Minute)
	case "print":
		printOnFD1(strings.Repeat("x", 200<<10) + "\nfrom C\n")
		fmt.Println("from Go")
		slog.Warn("too hot", "degrees", 1234567890)
	case "spawn", "spawn daemon":
		child := exec.Command("sleep", "60")
		child.Stderr = os.Stderr
		child.SysProcAttr = &syscall.SysProcAttr{Setsid: order == "spawn daemon"}
		if err := child.Start(); err != nil {
			return err
		}
		return plugin.Refuse("%d", child.Process.Pid)
	}
	return nil
}

func (f *fake) Sample(masks []plugin.Mask) (*plugin.Output, error) {
	out := &plugin.Output{StepID: f.step.ID, Counters: []plugin.Counter{{Name: "executed", Delta: f.executed}}}
	for _, mask := range masks {
		if len(mask.Words) == 0 {
			return nil, plugin.Refuse("empty mask")
		}
		out.Counters = append(out.Counters, plugin.Counter{Name: "words", Delta: uint64(len(mask.Words))})
	}
	if orders := f.step.Requires; len(orders) == 2 && orders[0] == "echo" {
		out.AttentionState = string(orders[1])
	}
	for _, r := range f.step.Cached {
		out.Requests = append(out.Requests, plugin.RequestOutput{ID: r.ID, Tokens: []int32{int32(r.ID)}})
	}
	return out, nil
}

func (f *fake) TakeDrafts() ([]plugin.Draft, error) {
	f.onDevice()
	return []plugin.Draft{{ID: 1, Tokens: []int32{8, 9}}}, nil
}

func (f *fake) Close() error {
	f.onDevice()
	fmt.Fprintln(os.Stderr, "worker closed")
	if f.cfg.ModelDir == "busy" {
		return errors.New("device busy")
	}
	return nil
}

func self(tb testing.TB) client.Candidate {
	path, err := os.Executable()
	require.NoError(tb, err)
	return client.Candidate{Name: "fake", Path: path}
}

// environment is that of the test binary in a role. By default the race detector
// would hold each exit up for a second.
func environment(role string, more ...string) []string {
	return append(append(os.Environ(), roleEnv+"="+role, "GORACE=atexit_sleep_ms=0 halt_on_error=1"), more...)
}

func options(role string, revisions ...int) client.Options {
	return client.Options{Env: environment(role), Revisions: revisions, StartTimeout: 30 * time.Second}
}

func start(tb testing.TB, opts client.Options) *client.Client {
	tb.Helper()
	c, err := client.Start(tb.Context(), self(tb), opts)
	require.NoError(tb, err)
	tb.Cleanup(func() { _ = c.Close() })
	return c
}

func settings() plugin.Config {
	return plugin.Config{MaxModelLen: 64, MaxNumSeqs: 4, MaxNumBatchedTokens: 32, BlockSize: 4}
}

func cacheSettings() plugin.CacheConfig {
	return plugin.CacheConfig{NumBlocks: 16, MaxModelLen: 64, MaxNumSeqs: 4, MaxNumBatchedTokens: 32, BlockSizes: []int{4}}
}

// warm takes a plugin through its life cycle, up to the first step.
func warm(tb testing.TB, c *client.Client, cfg plugin.Config) *client.Client {
	tb.Helper()
	ctx := tb.Context()
	require.NoError(tb, c.InitWorker(ctx, cfg))
	_, err := c.LoadModel(ctx)
	require.NoError(tb, err)
	_, err = c.AvailableMemory(ctx)
	require.NoError(tb, err)
	_, err = c.InitCache(ctx, cacheSettings())
	require.NoError(tb, err)
	require.NoError(tb, c.WarmUp(ctx))
	return c
}

func ready(tb testing.TB, revisions ...int) *client.Client {
	tb.Helper()
	return warm(tb, start(tb, options("plugin", revisions...)), settings())
}

// decode returns a step for request 1, with orders for the fake worker.
func decode(id uint64, orders ...plugin.Capability) *plugin.Step {
	return &plugin.Step{ID: id, Requires: orders, Cached: []plugin.CachedRequest{
		{ID: 1, Work: plugin.Work{NumComputed: 1, NumScheduled: 1}, Tokens: []int32{5, 6}, NumOutput: 1},
	}}
}

func masks(words int) func() []plugin.Mask {
	return func() []plugin.Mask { return []plugin.Mask{{ID: 1, Words: make([]uint32, words)}} }
}

func run(tb testing.TB, c *client.Client, step *plugin.Step, masks func() []plugin.Mask) (*plugin.Output, error) {
	if err := c.Submit(step, masks); err != nil {
		return nil, err
	}
	return c.Receive(tb.Context())
}

func eachRevision(t *testing.T, test func(t *testing.T, revision int)) {
	for _, revision := range client.Revisions() {
		t.Run(fmt.Sprint("revision ", revision), func(t *testing.T) { test(t, revision) })
	}
}

func script(t *testing.T, mode os.FileMode, body string) string {
	path := filepath.Join(t.TempDir(), "belay-platform-script")
	require.NoError(t, os.WriteFile(path, []byte(body), 0o600))
	require.NoError(t, os.Chmod(path, mode))
	return path
}

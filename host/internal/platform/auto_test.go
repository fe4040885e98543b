package platform

import (
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/client"
	"github.com/belay-engine/belay/plugin/server"
)

const asPlugin = "BELAY_TEST_AS_PLUGIN"

// TestMain makes the test binary a plugin that behaves as its argument says.
func TestMain(m *testing.M) {
	if os.Getenv(asPlugin) == "" {
		os.Exit(m.Run())
	}
	switch os.Args[1] {
	case "exits":
		os.Exit(1)
	case "silent":
		time.Sleep(time.Hour)
	}
	server.Main(fakePlatform{behaviour: os.Args[1]})
}

type fakePlatform struct {
	plugin.Platform
	behaviour string
}

func (p fakePlatform) Describe() plugin.Description {
	d := plugin.Description{Name: p.behaviour, Accelerator: p.behaviour != "cpu"}
	switch p.behaviour {
	case "absent":
		d.Unavailable = "no toolkit"
	case "unusable":
		d.Unavailable, d.Installed = "the toolkit is too old", true
	case "crashes":
		panic("the driver fell over")
	case "hangs":
		time.Sleep(time.Hour)
	default:
		d.Devices = []plugin.Device{{Name: "chip"}}
	}
	return d
}

func fakeCandidate(t *testing.T, behaviour string) client.Candidate {
	self, err := os.Executable()
	require.NoError(t, err)
	path := filepath.Join(t.TempDir(), "belay-platform-"+behaviour)
	require.NoError(t, os.Symlink(self, path))
	return client.Candidate{Name: behaviour, Path: path, Args: []string{behaviour}}
}

// syncedLog is written by the goroutines that read the plugins' output.
type syncedLog struct {
	sync.Mutex
	text strings.Builder
}

func (l *syncedLog) Write(p []byte) (int, error) {
	l.Lock()
	defer l.Unlock()
	return l.text.Write(p)
}

func (l *syncedLog) String() string {
	l.Lock()
	defer l.Unlock()
	return l.text.String()
}

func TestAutoFallsBackOnlyWhereNoAcceleratorIsInTrouble(t *testing.T) {
	t.Parallel()
	const brief, ample = 300 * time.Millisecond, time.Minute
	for _, c := range []struct {
		// plugins follow one called cpu. The survey has no time for the one called late.
		plugins, late            string
		patience                 time.Duration
		chosen, warning, refusal string
	}{
		{plugins: "absent", chosen: "cpu"},
		{plugins: "exits", chosen: "cpu", warning: "skipped a plugin.*belay-platform-exits"},
		{plugins: "absent works", chosen: "works"},
		{plugins: "unusable works", chosen: "works", warning: "skipped a plugin.*too old"},
		{plugins: "crashes works", chosen: "works", warning: "skipped a plugin.*belay-platform-crashes"},
		{plugins: "hangs works", late: "hangs", patience: time.Hour, chosen: "works", warning: "skipped a plugin.*belay-platform-hangs"},
		{plugins: "works", late: "works", patience: ample, chosen: "works", warning: "waiting for a slow plugin"},
		{plugins: "absent unusable", refusal: "belay-platform-unusable has no device: the toolkit is too old"},
		{plugins: "crashes", refusal: "belay-platform-crashes.*the driver fell over"},
		{plugins: "hangs", late: "hangs", patience: brief, refusal: "belay-platform-hangs hangs"},
		{plugins: "silent", late: "silent", patience: brief, refusal: "belay-platform-silent hangs"},
	} {
		t.Run(c.plugins, func(t *testing.T) {
			t.Parallel()
			var log syncedLog
			options := client.Options{
				Env:    []string{asPlugin + "=1", "GORACE=atexit_sleep_ms=0"},
				Logger: slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelWarn})),
			}
			var probes []Probe
			for name := range strings.FieldsSeq("cpu " + c.plugins) {
				timeout := ample
				if name == c.late {
					timeout = time.Microsecond
				}
				probes = append(probes, probe(t.Context(), fakeCandidate(t, name), options, timeout))
			}
			p, _, err := choose(t.Context(), "cpu", probes, options, c.patience)
			if c.refusal != "" {
				assert.Regexp(t, `(?s)^--device auto: plugin \S*`+c.refusal+`.*pass --device cpu`, err)
				return
			}
			require.NoError(t, err)
			assert.NoError(t, p.Close())
			assert.Equal(t, c.chosen, p.Description.Name)
			assert.Regexp(t, c.warning, log.String())
			assert.Equal(t, c.warning == "", log.String() == "")
		})
	}
}

func TestBatchInvarianceIsRefusedWhereItIsNotDeclared(t *testing.T) {
	has := Plugin{Description: plugin.Description{Capabilities: []plugin.Capability{plugin.BatchInvariant}}}
	lacks := Plugin{Description: plugin.Description{Name: "acme"}}
	for value, wanted := range map[string]bool{"": false, "0": false, "false": false, "1": true, "true": true, "2": true} {
		t.Setenv("VLLM_BATCH_INVARIANT", value)
		assert.NoError(t, has.CheckInvariance())
		if wanted {
			assert.Regexp(t, `^VLLM_BATCH_INVARIANT is "`+value+`", but on the acme platform.*Unset it`, lacks.CheckInvariance())
		} else {
			assert.NoError(t, lacks.CheckInvariance())
		}
	}
}

package batch

import (
	"context"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func savedCopy(t *testing.T, err error) string {
	t.Helper()
	match := regexp.MustCompile(`saved in (.*), so`).FindStringSubmatch(err.Error())
	require.NotNil(t, match, "%v", err)
	return match[1]
}

func TestAnOutputThatIsLostDuringTheRunIsAnError(t *testing.T) {
	t.Setenv("TMPDIR", t.TempDir())
	input := requestLines(6)
	whole := answers(t, input)
	lines := strings.SplitAfter(whole, "\n")
	for name, c := range map[string]struct {
		harm  func(path string) error
		want  string
		saved bool
	}{
		"deleted":        {os.Remove, "was deleted or moved", true},
		"folder deleted": {func(path string) error { return os.RemoveAll(filepath.Dir(path)) }, "was deleted or moved", true},
		"moved":          {func(path string) error { return os.Rename(path, path+".1") }, "was deleted or moved", true},
		"replaced": {func(path string) error {
			write(t, path+".new", read(t, path))
			return os.Rename(path+".new", path)
		}, "was replaced", true},
		"emptied":   {func(path string) error { return os.Truncate(path, 0) }, "was truncated", false},
		"cut short": {func(path string) error { return os.Truncate(path, int64(len(lines[0])+9)) }, "was truncated", false},
	} {
		// The harm is done while the last line runs, or while a line runs that never ends.
		for at, kept := range map[int]int{5: 6, 3: 3} {
			synctest.Test(t, func(t *testing.T) {
				cfg, start := files(t, input), time.Now()
				_, err := runWith(t.Context(), cfg, &echo{before: func(ctx context.Context, i int) int {
					if i == at {
						assert.NoError(t, c.harm(cfg.Output))
					}
					if i == kept {
						<-ctx.Done()
					}
					return 0
				}}, Options{Concurrency: 1})
				require.ErrorContains(t, err, c.want, name)
				assert.LessOrEqual(t, time.Since(start), time.Second, name)
				if c.saved {
					cfg.Output = savedCopy(t, err)
					assert.Equal(t, strings.Join(lines[:kept], ""), read(t, cfg.Output), name)
				}

				cfg.Input, cfg.Resume = files(t, input).Input, true
				_, err = run(t.Context(), cfg, &echo{})
				require.NoError(t, err, name)
				assert.Equal(t, whole, read(t, cfg.Output), name)
			})
		}
	}
}

func TestAnOutputThatIsLostWhileTheModelLoadsIsAnError(t *testing.T) {
	cfg, first := files(t, requestLines(2)), answers(t, requestLines(1))
	cfg.Resume = true
	runAfter := func(harm func() error) error {
		write(t, cfg.Output, first)
		job, err := Open(cfg)
		require.NoError(t, err)
		defer func() { require.NoError(t, job.Close()) }()
		require.NoError(t, harm())
		return job.Run(t.Context(), &echo{}, Options{})
	}
	require.ErrorContains(t, runAfter(func() error { return os.Truncate(cfg.Output, 0) }), "was truncated")
	assert.Empty(t, read(t, cfg.Output), "it is not padded to its former size")

	err := runAfter(func() error { return os.Remove(cfg.Output) })
	require.ErrorContains(t, err, "was deleted")
	assert.Equal(t, first, read(t, savedCopy(t, err)))
}

func TestADeviceCanBeTheOutput(t *testing.T) {
	counts, err := run(t.Context(), Config{Input: files(t, requestLines(2)).Input, Output: os.DevNull}, &echo{})
	require.NoError(t, err)
	assert.Equal(t, Counts{Total: 2, Done: 2}, counts)
}

//go:build linux && cgo

package test

import (
	"bytes"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/plugin"
)

// recordingPlugin, with a device's name after it, is the name under which the test binary
// serves [recording].
const recordingPlugin = "belay-platform-recording-"

// draftsFile is in the model's folder, and has a [recordedDraft] on each line.
const draftsFile = "drafts.jsonl"

// recordedDraft is what a worker proposed after a request's tokens.
type recordedDraft struct{ Tokens, Drafts []int32 }

// recording is a platform that writes down its drafts, which no output shows.
type recording struct{ plugin.Platform }

func (p recording) NewWorker(cfg plugin.Config) (plugin.Worker, error) {
	w, err := p.Platform.NewWorker(cfg)
	return recordingWorker{w, filepath.Join(cfg.ModelDir, draftsFile), map[plugin.RequestID][]int32{}}, err
}

type recordingWorker struct {
	plugin.Worker
	path   string
	tokens map[plugin.RequestID][]int32
}

func (w recordingWorker) Execute(step *plugin.Step) error {
	for _, r := range step.New {
		w.tokens[r.ID] = slices.Concat(r.Prompt, r.Output)
	}
	return w.Worker.Execute(step)
}

func (w recordingWorker) Sample(masks []plugin.Mask) (*plugin.Output, error) {
	out, err := w.Worker.Sample(masks)
	if err == nil {
		for _, r := range out.Requests {
			w.tokens[r.ID] = append(w.tokens[r.ID], r.Tokens...)
		}
	}
	return out, err
}

func (w recordingWorker) TakeDrafts() ([]plugin.Draft, error) {
	drafts, err := w.Worker.(plugin.Drafter).TakeDrafts()
	file, errOpen := os.OpenFile(w.path, os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o644)
	for _, d := range drafts {
		err = errors.Join(err, json.NewEncoder(file).Encode(recordedDraft{w.tokens[d.ID], d.Tokens}))
	}
	return drafts, errors.Join(err, errOpen, file.Close())
}

func startRecording(t *testing.T, cfg host.Config) *host.Engine {
	self, err := os.Executable()
	require.NoError(t, err)
	cfg.Plugins.Dirs = []string{t.TempDir()}
	require.NoError(t, os.Symlink(self, filepath.Join(cfg.Plugins.Dirs[0], recordingPlugin+cfg.Device)))
	cfg.Device = "recording-" + cfg.Device
	return start(t, cfg)
}

// takeRecordedDrafts returns the drafts for a model since the last call.
func takeRecordedDrafts(t *testing.T, model string) (drafts []recordedDraft) {
	path := filepath.Join(model, draftsFile)
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	require.NoError(t, errors.Join(err, os.Remove(path)))
	for line := range bytes.Lines(data) {
		var d recordedDraft
		require.NoError(t, json.Unmarshal(line, &d))
		drafts = append(drafts, d)
	}
	return drafts
}

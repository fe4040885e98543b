//go:build release

package release

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/fixture"
)

const module = "github.com/belay-engine/belay"

// buildExample builds one of the release's examples against today's tree, as a
// user who upgrades would: only go.mod changes.
func buildExample(t *testing.T, example, output string) {
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, os.DirFS(filepath.Join(*released, "examples", example))))
	if _, err := os.Stat(filepath.Join(dir, "go.mod")); err != nil {
		mustRun(t, nil, "go", "-C", dir, "mod", "init", "example.com/"+example)
	}
	sums, err := os.ReadFile(filepath.Join(*today, "go.sum"))
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "go.sum"), sums, 0o644))
	mustRun(t, nil, "go", "-C", dir, "mod", "edit", "-require", module+"@v0.0.0", "-replace", module+"="+*today)
	mustRun(t, []string{"CGO_ENABLED=0"}, "go", "-C", dir, "build", "-mod=mod", "-o", output, ".")
	require.NoError(t, os.Chmod(output, 0o755))
}

func TestTheReleasedExamplePlatformIsRightOrRefuses(t *testing.T) {
	t.Parallel()
	plugins := t.TempDir()
	buildExample(t, "platform", filepath.Join(plugins, "belay-platform-example"))
	for _, model := range fixture.Models(t) {
		t.Run(model.Name, func(t *testing.T) {
			// The platform has no sliding window, so the context ends where the window would.
			model.Prompts = slices.DeleteFunc(model.Prompts, func(p fixture.Prompt) bool {
				return model.Window > 0 && len(p.Tokens)+len(p.Greedy) > model.Window
			})
			j := newJob(t, model)
			log, err := run(t, nil, program(*today, "belay"), j.args("--plugin-dir", plugins, "--device", "example")...)
			if _, statErr := os.Stat(filepath.Join(*released, "testdata", "models", model.Name)); statErr != nil && err != nil {
				assert.Contains(t, log, "the example platform", "a model that came after the release may be refused, but by name")
				return
			}
			require.NoError(t, err, log)
			j.check(t, float32Tolerance)
		})
	}
}

func TestTheReleasedExampleProgramGenerates(t *testing.T) {
	t.Parallel()
	binary := filepath.Join(t.TempDir(), "generate")
	buildExample(t, "generate", binary)
	model := fixture.Load(t, "llama").Dir
	got := mustRun(t, []string{"BELAY_PLUGIN_PATH=" + filepath.Join(*today, "bin")}, binary, model)
	assert.Regexp(t, `"The capital of France is.+"\n"The future of AI is.+"\n`, got)
}

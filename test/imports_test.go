package test

import (
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const module = "github.com/belay-engine/belay/"

// arrows lists the top-level folders that each one may import besides itself.
var arrows = map[string][]string{
	"plugin":    nil,
	"host":      {"plugin", "internal"},
	"attention": {"plugin"},
	"worker":    {"attention", "plugin"},
	"cpu":       {"worker", "attention", "plugin"},
	"ascend":    {"worker", "attention", "plugin"},
	"internal":  {"plugin"},
	"cmd":       {"host", "plugin", "cpu", "ascend", "internal"},
	"examples":  {"host", "worker", "attention", "plugin"},
	"test":      {"host", "plugin", "cpu", "ascend", "internal"},
}

// layers lists the packages between the engine and an HTTP API, lowest first. Each
// is for those after it, and for the APIs.
var layers = []string{"host/internal/turn", "host/internal/httpapi", "host/internal/anthropic", "host/openai"}

// formats lists the packages that read a checkpoint's file formats. They import
// nothing else of the module's, so the host's side and the plugin's may both use them.
var formats = []string{"internal/configjson", "internal/gguf", "internal/safetensors"}

// breach says why the package in dir may not import path, or returns "".
func breach(dir, path string) string {
	from, _, _ := strings.Cut(dir, "/")
	to, _, _ := strings.Cut(path, "/")
	allowed, known := arrows[from]
	messages := regexp.MustCompile(`^plugin/internal/pb/workerv(\d+)$`).FindStringSubmatch(path)
	switch {
	case slices.Contains(formats, dir) && !slices.Contains(formats, path):
		return "a file format stands alone"
	case slices.Contains(formats, path) && (from == "plugin" || from == "worker"):
		return ""
	case !known || from != to && !slices.Contains(allowed, to):
		return "against the import arrows"
	case slices.Contains(layers, dir) && slices.Index(layers, path) > slices.Index(layers, dir):
		return "turn knows nothing of HTTP, and httpapi of no API"
	case strings.HasPrefix(path, "plugin/internal/pb/") && !strings.HasPrefix(dir, "plugin/internal/"):
		return "generated code is for the shims"
	case dir == "plugin/internal/rev4" && path == "plugin/internal/rev3", dir == "plugin/internal/pb/workerv4" && path == "plugin/internal/pb/workerv3":
		return "" // Revision 4 changes only the step stream of revision 3.
	case messages != nil && dir != "plugin/internal/rev"+messages[1]:
		return "a revision's messages are for its own shim"
	case regexp.MustCompile(`^plugin/internal/rev\d+$`).MatchString(path) && dir != "plugin/internal/revision":
		return "a shim is for the table of revisions"
	}
	return ""
}

func TestImportsKeepToTheArrows(t *testing.T) {
	imports := 0
	require.NoError(t, fs.WalkDir(os.DirFS(".."), ".", func(file string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && (file == "bin" || file == "dist" || file == ".git"):
			return fs.SkipDir
		case !strings.HasSuffix(file, ".go") || strings.HasSuffix(file, "_test.go"):
			return nil
		}
		parsed, err := parser.ParseFile(token.NewFileSet(), filepath.Join("..", file), nil, parser.ImportsOnly)
		if err != nil {
			return err
		}
		for _, spec := range parsed.Imports {
			if path, ours := strings.CutPrefix(strings.Trim(spec.Path.Value, `"`), module); ours {
				imports++
				assert.Empty(t, breach(filepath.Dir(file), path), "%s imports %s", file, path)
			}
		}
		return nil
	}))
	assert.Positive(t, imports)
}

func TestTheImportRulesCanFail(t *testing.T) {
	for _, c := range [][2]string{
		{"host", "worker"}, {"host/openai", "cpu"}, {"plugin/conformance", "attention"}, {"worker", "host"}, {"cpu", "internal/buildinfo"},
		{"plugin/client", "plugin/internal/pb/commonv1"}, {"plugin/internal/rev2", "plugin/internal/pb/workerv3"},
		{"plugin/server", "plugin/internal/rev3"}, {"host/internal/turn", "host/internal/httpapi"}, {"host/internal/httpapi", "host/openai"},
	} {
		assert.NotEmpty(t, breach(c[0], c[1]), c)
	}
}

package revision_test

import (
	"go/parser"
	"go/token"
	"io/fs"
	"path"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOnlyTheShimsImportARevision(t *testing.T) {
	const root = "../../.."
	importers := map[*regexp.Regexp]string{
		regexp.MustCompile(`^".*/proto/belay/worker/v(\d+)"$`): "plugin/internal/rev$1",
		regexp.MustCompile(`^".*/plugin/internal/rev\d+"$`):    "plugin/internal/revision",
	}
	seen := 0
	require.NoError(t, filepath.WalkDir(root, func(file string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && (entry.Name() == ".git" || entry.Name() == "bin") {
			return fs.SkipDir
		}
		if err != nil || !strings.HasSuffix(file, ".go") {
			return err
		}
		parsed, err := parser.ParseFile(token.NewFileSet(), file, nil, parser.ImportsOnly)
		if err != nil {
			return err
		}
		for _, spec := range parsed.Imports {
			for imported, importer := range importers {
				if imported.MatchString(spec.Path.Value) {
					seen++
					assert.Equal(t, path.Join(root, imported.ReplaceAllString(spec.Path.Value, importer)), path.Dir(file),
						"%s imports %s", file, spec.Path.Value)
				}
			}
		}
		return nil
	}))
	assert.NotZero(t, seen)
}

package hub

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/belay-engine/belay/internal/gguf"
)

const ggufExtension = ".gguf"

// A choice picks one model among a repository's or a folder's GGUF files. It is the end of
// a file's name, which is usually its quantization, or else the whole of a file's path.
var (
	choicePattern = regexp.MustCompile(`^(.+):(\w[\w.+-]*(?:/\w[\w.+-]*)*)$`)
	filePattern   = regexp.MustCompile(`^([^/]+/[^/]+)/(\w[\w.+-]*(?:/\w[\w.+-]*)*\.(?i:gguf))$`)
	ggufEnding    = regexp.MustCompile(`(-\d{5}-of-\d{5})?\.(?i:gguf)$`)
)

// splitChoice takes apart owner/model:Q4_K_M, or owner/model/file.gguf.
func splitChoice(model string) (name, choice string) {
	if match := choicePattern.FindStringSubmatch(model); match != nil {
		return match[1], match[2]
	}
	if match := filePattern.FindStringSubmatch(model); match != nil && validRepoName(match[1]) {
		// A path with a misspelled name is likelier than a repository that is named like a folder here.
		if owner, _, _ := strings.Cut(model, "/"); !exists(owner) {
			return match[1], match[2]
		}
	}
	return model, ""
}

func isGGUF(name string) bool { return hasExtension(ggufExtension)(name) }

func ggufStem(name string) string { return ggufEnding.ReplaceAllString(name, "") }

// ggufModels returns the first part of each language model among files. Of one that is
// there both whole and split, it returns the whole one.
func ggufModels(files []string) (models []string) {
	for _, name := range files {
		base := strings.ToLower(path.Base(name))
		if !isGGUF(name) || !fs.ValidPath(name) || strings.Contains(base, "mmproj") || strings.HasPrefix(base, "imatrix") || strings.HasPrefix(base, ".") {
			continue
		}
		if whole := ggufStem(name) + path.Ext(name); slices.Contains(files, whole) {
			name = whole
		}
		models = append(models, gguf.Parts(name)[0])
	}
	slices.Sort(models)
	return slices.Compact(models)
}

// chooseGGUF returns the parts of the one model among files that the choice fits. An empty
// choice fits all.
func chooseGGUF(where string, files []string, choice string) ([]string, error) {
	if isGGUF(choice) && slices.Contains(files, choice) {
		return gguf.Parts(choice), nil
	}
	all := ggufModels(files)
	ending := regexp.MustCompile(`(?i)(^|[-_./])` + regexp.QuoteMeta(choice) + `$`)
	fitting := slices.DeleteFunc(slices.Clone(all), func(name string) bool { return choice != "" && !ending.MatchString(ggufStem(name)) })
	switch {
	case len(fitting) == 1:
		return gguf.Parts(fitting[0]), nil
	case len(all) == 0:
		return nil, fmt.Errorf("%s has no GGUF file of a language model", where)
	case len(fitting) == 0:
		return nil, fmt.Errorf("%s has no GGUF file for %s; it has %s", where, choice, strings.Join(all, ", "))
	}
	return nil, askForChoice(where, fitting)
}

func askForChoice(where string, models []string) error {
	return fmt.Errorf("%s has the GGUF files %s; choose one by its quantization or its name, as in %[1]s:%[3]s", where, strings.Join(models, ", "), models[0])
}

// filesUnder lists the files in a folder and in its subfolders, where large repositories keep each quantization.
func filesUnder(dir string) (files []string) {
	// What cannot be read is not there.
	_ = fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() && isGGUF(name) && exists(filepath.Join(dir, name)) {
			files = append(files, name)
		}
		return nil
	})
	return files
}

// cachedGGUF returns the parts of the chosen model, if a snapshot has any of them.
func (c cache) cachedGGUF(commit string) []string {
	parts, _ := chooseGGUF("", filesUnder(c.snapshot(commit)), c.choice) // An error is a cache miss.
	return parts
}

// findGGUF asks the hub for the parts of the chosen model. A file's own name needs no list.
func (r *repository) findGGUF(ctx context.Context, haveFallback bool) ([]string, error) {
	if isGGUF(r.cache.choice) {
		return gguf.Parts(r.cache.choice), nil
	}
	files := r.remote.list(ctx, r.revision)
	if files == nil && !haveFallback {
		err := r.client.retry(ctx, "the list of files", func() (_ bool, err error) {
			files, err = r.client.listOnce(ctx, r.revision)
			return false, err
		})
		if answer, ok := errors.AsType[*statusError](err); err != nil && (!ok || answer.status != http.StatusNotFound || answer.code != "") {
			return nil, err
		}
	}
	if files == nil {
		return nil, fmt.Errorf("%s does not list the files of %s; check the name, or give a file's own, as in %[2]s:model-%[3]s.gguf", r.client.endpoint.Host, r.name, r.cache.choice)
	}
	return chooseGGUF(r.name, files, r.cache.choice)
}

// updateGGUF downloads all the parts of a model, given its first.
func (r *repository) updateGGUF(ctx context.Context, first remoteFile) error {
	parts, found := gguf.Parts(first.name), map[string]remoteFile{first.name: first}
	if err := r.statMore(ctx, first.commit, parts, found); err != nil {
		return err
	}
	if i := slices.IndexFunc(parts, func(name string) bool { return found[name].name == "" }); i >= 0 {
		return fmt.Errorf("%s has no %s, which Belay needs; use a complete copy of the model", r.name, parts[i])
	}
	missing, err := r.lacksWeights(first.commit, parts, found)
	if missing && err == nil {
		err = r.checkHeaders(ctx, first.name, found)
	}
	if err != nil {
		return err
	}
	progress := newProgress(r.progress, r.name)
	defer progress.close()
	if err := r.fetchAll(ctx, first.commit, parts, found, progress); err != nil {
		return err
	}
	return r.cache.setRef(r.revision, first.commit)
}

// checkHeaders looks for a reason to refuse the model in its headers, and downloads no more.
func (r *repository) checkHeaders(ctx context.Context, first string, found map[string]remoteFile) error {
	prefix := r.name + "/"
	header, err := gguf.Read(prefix+first, func(name string) (h *gguf.Header, err error) {
		file := found[strings.TrimPrefix(name, prefix)]
		if file.size < 0 {
			file.size = 1 << 60
		}
		var refusal error
		err = r.client.retry(ctx, "the header", func() (bool, error) {
			return false, r.client.do(ctx, http.MethodGet, r.remote.fileURL(file.commit, file.name), 0, func(_ *http.Response, body io.Reader) error {
				if h, refusal = gguf.ReadHeader(body, file.size); errors.Is(refusal, ErrUnavailable) {
					return refusal
				}
				return nil
			})
		})
		if err != nil {
			return nil, err
		}
		return h, refusal
	})
	if err != nil || r.beforeGGUF == nil {
		return err
	}
	return r.beforeGGUF(ctx, header)
}

package hub

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

const (
	configFile    = "config.json"
	tokenizerFile = "tokenizer.json"
	weightsFile   = "model.safetensors"
	indexFile     = "model.safetensors.index.json"
	templatesDir  = "additional_chat_templates"
)

var commitPattern = regexp.MustCompile(`^[0-9a-f]{40}$`)

// cache is one repository's part of the Hugging Face cache:
//
//	models--owner--name/blobs/<hash>
//	models--owner--name/snapshots/<commit>/<file>   a relative link to a blob
//	models--owner--name/.no_exist/<commit>/<file>   the commit has no such file
//	models--owner--name/refs/<revision>             a commit hash
//	.locks/models--owner--name/<hash>.lock
//	.locks/models--owner--name/belay.lock           shared by downloads, exclusive for removal
type cache struct {
	dir, snapshots, locks string
	// part is what a snapshot must hold to count as usable.
	part Part
	// choice picks the model if the part is ggufOnly.
	choice string
}

func newCache(root, repo string, part Part) cache {
	folder := "models--" + strings.ReplaceAll(repo, "/", "--")
	dir := filepath.Join(root, folder)
	return cache{dir: dir, snapshots: filepath.Join(dir, "snapshots"), locks: filepath.Join(root, ".locks", folder), part: part}
}

func (c cache) blob(hash string) string       { return filepath.Join(c.dir, "blobs", hash) }
func (c cache) lock(hash string) string       { return filepath.Join(c.locks, hash+".lock") }
func (c cache) ref(revision string) string    { return filepath.Join(c.dir, "refs", revision) }
func (c cache) snapshot(commit string) string { return filepath.Join(c.snapshots, commit) }
func (c cache) repositoryLock() string        { return c.lock("belay") }

func (c cache) absenceMarker(commit, name string) string {
	return filepath.Join(c.dir, ".no_exist", commit, name)
}

// commit returns the commit that revision last stood for, or "".
func (c cache) commit(revision string) string {
	if commitPattern.MatchString(revision) {
		return revision
	}
	data, _ := os.ReadFile(c.ref(revision)) // an unreadable ref is a cache miss
	if commit := strings.TrimSpace(string(data)); commitPattern.MatchString(commit) {
		return commit
	}
	return ""
}

func (c cache) has(commit, name string) bool {
	return exists(filepath.Join(c.snapshot(commit), name))
}

// hasAll reports whether a snapshot has every one of names.
func (c cache) hasAll(commit string, names []string) bool {
	return !slices.ContainsFunc(names, func(name string) bool { return !c.has(commit, name) })
}

// usable reports whether a snapshot holds every required file. Those are linked
// after the optional ones, so an interrupted download is never usable.
func (c cache) usable(commit string) bool {
	if commit == "" || !c.hasAll(commit, c.part.requiredFiles()) {
		return false
	}
	if !c.part.hasCheckpoint() {
		return true
	}
	weights, err := c.weights(commit, c.checkpoint(commit))
	return err == nil && len(weights) > 0 && c.hasAll(commit, weights)
}

// complete reports whether the hub has nothing to add to a snapshot. One that
// another program made may be usable, yet silent about an optional file.
func (c cache) complete(commit string) bool {
	return c.usable(commit) && !slices.ContainsFunc(c.part.optionalFiles(), func(name string) bool {
		return !c.has(commit, name) && !exists(c.absenceMarker(commit, name))
	})
}

// checkpoint finds the checkpoint among the files that a snapshot has so far.
func (c cache) checkpoint(commit string) checkpoint {
	if c.part == ggufOnly {
		return checkpoint{weights: c.cachedGGUF(commit)}
	}
	entries, _ := os.ReadDir(c.snapshot(commit)) // An unreadable snapshot is a cache miss.
	var files []string
	for _, entry := range entries {
		if c.has(commit, entry.Name()) {
			files = append(files, entry.Name())
		}
	}
	return findCheckpoint(files)
}

// weights returns a checkpoint's files of tensors. Its index must be in the snapshot.
func (c cache) weights(commit string, ckpt checkpoint) ([]string, error) {
	if len(ckpt.indexes) == 0 {
		return ckpt.weights, nil
	}
	if len(ckpt.indexes) > 1 {
		return nil, fmt.Errorf("%s and %s are two checkpoints; download one of them and give its folder", ckpt.indexes[0], ckpt.indexes[1])
	}
	return c.shards(commit, ckpt.indexes[0])
}

// shards returns the files that an index in a snapshot names.
func (c cache) shards(commit, indexName string) ([]string, error) {
	data, err := os.ReadFile(filepath.Join(c.snapshot(commit), indexName))
	if err != nil {
		return nil, err
	}
	var index struct {
		WeightMap map[string]string `json:"weight_map"`
	}
	if err := json.Unmarshal(data, &index); err != nil {
		return nil, fmt.Errorf("%s is malformed: %w", indexName, err)
	}
	names := slices.Compact(slices.Sorted(maps.Values(index.WeightMap)))
	if len(names) == 0 {
		return nil, fmt.Errorf("%s names no weights", indexName)
	}
	for _, name := range names {
		if !fs.ValidPath(name) || !isSafetensors(name) {
			return nil, fmt.Errorf("%s names %q, which is not a safetensors file inside the repository", indexName, name)
		}
	}
	return names, nil
}

// link makes a blob appear in a snapshot. It leaves a link that is already right
// alone, since another process may be loading the model through it.
func (c cache) link(commit, name, hash string) error {
	path := filepath.Join(c.snapshot(commit), name)
	target, err := filepath.Rel(filepath.Dir(path), c.blob(hash))
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return err
	}
	if err := os.Symlink(target, path); !errors.Is(err, fs.ErrExist) {
		return err
	}
	if present, _ := os.Readlink(path); present == target {
		return nil
	}
	return replace(path, func(temp string) error { return os.Symlink(target, temp) })
}

func (c cache) markAbsent(commit, name string) error {
	return writeFile(c.absenceMarker(commit, name), "")
}

func (c cache) setRef(revision, commit string) error {
	if c.commit(revision) == commit {
		return nil
	}
	return writeFile(c.ref(revision), commit)
}

func writeFile(path, content string) error {
	return replace(path, func(temp string) error { return os.WriteFile(temp, []byte(content), 0o666) })
}

// replace atomically puts at path whatever create makes at a temporary name.
func replace(path string, create func(temp string) error) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return err
	}
	temp := path + "." + rand.Text() + ".tmp"
	err := create(temp)
	if err == nil {
		err = os.Rename(temp, path)
	}
	if err != nil {
		_ = os.Remove(temp)
	}
	return err
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// isCacheError reports whether err came from the file system.
func isCacheError(err error) bool {
	_, isPath := errors.AsType[*fs.PathError](err)
	_, isLink := errors.AsType[*os.LinkError](err)
	return isPath || isLink
}

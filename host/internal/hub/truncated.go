package hub

import (
	"bytes"
	"context"
	"encoding/json/jsontext"
	"errors"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"

	"github.com/belay-engine/belay/internal/gguf"
	"github.com/belay-engine/belay/internal/safetensors"
)

// A full disk or an interrupted copy of the cache leaves files that end early.
// Those are fetched again. People also edit files in the cache, config.json above
// all, and an edit is never overwritten.

// firstTruncated returns a file of the snapshot that seems to end early, or "".
func (c cache) firstTruncated(commit string) string {
	if commit == "" {
		return ""
	}
	for _, name := range c.wanted(commit) {
		if seemsTruncated(filepath.Join(c.snapshot(commit), name)) {
			return name
		}
	}
	return ""
}

// wanted lists the files that would be read from a snapshot, present or not.
func (c cache) wanted(commit string) []string {
	if c.part == ggufOnly {
		return c.cachedGGUF(commit)
	}
	names := slices.Concat(c.part.optionalFiles(), c.part.requiredFiles())
	templates, _ := os.ReadDir(filepath.Join(c.snapshot(commit), templatesDir))
	for _, template := range templates {
		names = append(names, templatesDir+"/"+template.Name())
	}
	if c.part.hasCheckpoint() {
		ckpt := c.checkpoint(commit)
		weights, _ := c.weights(commit, ckpt) // An unreadable index is itself in the list.
		names = slices.Concat(names, ckpt.descriptions, ckpt.indexes, weights)
	}
	return names
}

// seemsTruncated judges a file without the hub, and without reading weights.
func seemsTruncated(path string) bool {
	info, err := os.Stat(path)
	if err != nil || !info.Mode().IsRegular() {
		return false
	}
	f, err := os.Open(path)
	if err != nil {
		return false
	}
	defer func() { _ = f.Close() }()
	switch {
	case isGGUF(path):
		_, err := gguf.ReadHeader(f, info.Size())
		return errors.Is(err, gguf.ErrTruncated)
	case isSafetensors(path):
		_, err := safetensors.ReadHeader(f, info.Size())
		return errors.Is(err, safetensors.ErrTruncated)
	case hasExtension(".json")(path):
		err := jsontext.NewDecoder(f, jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true)).SkipValue()
		return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)
	}
	// A template may end anywhere, so only the hash that names its blob can tell.
	target, _ := os.Readlink(path)
	want := filepath.Base(target)
	if !hashPattern.MatchString(want) {
		return false
	}
	got, err := hashLike(want, f, info.Size())
	return err == nil && got != want
}

// holds reports whether a snapshot has file, whole or as somebody has edited it.
func (r *repository) holds(ctx context.Context, commit string, file remoteFile) (bool, error) {
	path := filepath.Join(r.cache.snapshot(commit), file.name)
	switch {
	case !exists(path):
		return false, nil
	case hasSize(path, file.size):
		return true, nil
	}
	truncated, err := r.isTruncated(ctx, path, file)
	if truncated {
		r.logger.Warn("a file in the cache is truncated; downloading it again", "file", path)
	}
	return !truncated, err
}

// isTruncated reports whether path holds only the beginning of the hub's file.
func (r *repository) isTruncated(ctx context.Context, path string, file remoteFile) (truncated bool, err error) {
	if isWeights(path) {
		return seemsTruncated(path), nil
	}
	local, err := os.ReadFile(path)
	if err != nil {
		return false, err
	}
	err = r.client.retry(ctx, file.name, func() (bool, error) {
		return false, r.client.do(ctx, http.MethodGet, r.remote.fileURL(file.commit, file.name), 0, func(_ *http.Response, body io.Reader) error {
			remote, err := io.ReadAll(io.LimitReader(body, int64(len(local))+1))
			truncated = len(remote) > len(local) && bytes.HasPrefix(remote, local)
			return err
		})
	})
	return truncated, err
}

package hub

import (
	"context"
	"crypto/sha1"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
)

// errBadPartial marks a failure that a download from the first byte may cure.
var errBadPartial = errors.New("the download is corrupt")

// fetchBlob puts file in the cache unless it is there. Bytes gather in
// <hash>.incomplete, which outlives a failure and is renamed once verified.
func (r *repository) fetchBlob(ctx context.Context, file remoteFile, progress *progress) error {
	path := r.cache.blob(file.hash)
	if hasSize(path, file.size) {
		return nil
	}
	lock, err := r.lock(ctx, r.cache.lock(file.hash), exclusive, "waiting for another download of the same file", "file", file.name)
	if err != nil {
		return err
	}
	defer func() { _ = lock.Unlock() }()
	if hasSize(path, file.size) {
		return nil
	}

	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return err
	}
	partial, err := os.OpenFile(path+".incomplete", os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o666)
	if err != nil {
		return err
	}
	defer func() { _ = partial.Close() }() // Sync reports write errors
	d := &download{client: r.client, url: r.remote.fileURL(file.commit, file.name), file: file, partial: partial, report: progress.track(file)}
	if err := r.client.retry(ctx, file.name, func() (bool, error) { return d.attempt(ctx) }); err != nil {
		return err
	}
	if err := partial.Sync(); err != nil {
		return err
	}
	return os.Rename(partial.Name(), path)
}

func hasSize(path string, size int64) bool {
	info, err := os.Stat(path)
	return err == nil && info.Size() == size
}

// download is one file on its way into partial.
type download struct {
	client   *client
	url      string
	file     remoteFile
	partial  *os.File
	report   func(bytes int64)
	size     int64 // of partial
	furthest int64 // the largest size after any attempt
}

// attempt fetches the missing bytes and verifies the whole.
func (d *download) attempt(ctx context.Context) (advanced bool, err error) {
	if d.size, err = d.partial.Seek(0, io.SeekEnd); err != nil {
		return false, err
	}
	if d.file.size < 0 || d.size < d.file.size {
		err = d.client.do(ctx, http.MethodGet, d.url, d.size, d.receive)
	}
	if hasStatus(err, http.StatusRequestedRangeNotSatisfiable) {
		err = fmt.Errorf("%w: the hub refused to resume at byte %d", errBadPartial, d.size)
	}
	if err == nil {
		err = d.verify()
	}
	advanced, d.furthest = d.size > d.furthest, max(d.size, d.furthest)
	if errors.Is(err, errBadPartial) {
		if err := d.partial.Truncate(0); err != nil {
			return false, err
		}
		return false, err
	}
	return advanced, err
}

func (d *download) receive(resp *http.Response, body io.Reader) error {
	if resp.StatusCode != http.StatusPartialContent { // the whole file, whatever was asked for
		if err := d.partial.Truncate(0); err != nil {
			return err
		}
		d.size = 0
	} else if got := resp.Header.Get("Content-Range"); !strings.HasPrefix(got, fmt.Sprintf("bytes %d-", d.size)) {
		return fmt.Errorf("%w: asked to resume at byte %d, the hub sent %q", errBadPartial, d.size, got)
	}
	if d.file.size >= 0 {
		body = io.LimitReader(body, d.file.size-d.size+1) // one byte more shows an overlong answer
	}
	_, err := io.Copy(d, body)
	return err
}

func (d *download) Write(p []byte) (int, error) {
	n, err := d.partial.Write(p)
	d.size += int64(n)
	d.report(d.size)
	return n, err
}

func (d *download) verify() error {
	if d.size < d.file.size {
		return networkError{fmt.Errorf("the answer ended after %d of %d bytes", d.size, d.file.size)}
	}
	if d.file.size >= 0 && d.size > d.file.size {
		return fmt.Errorf("%w: it is longer than the %d bytes announced", errBadPartial, d.file.size)
	}
	got, err := hashLike(d.file.hash, io.NewSectionReader(d.partial, 0, d.size), d.size)
	if err == nil && got != d.file.hash {
		return fmt.Errorf("%w: its hash is %s, not %s; check %s and any proxy", errBadPartial, got, d.file.hash, d.client.hub.conventions().endpointVar)
	}
	return err
}

// hashLike hashes content in the way that gave example: as a git blob if that is
// a SHA-1, and otherwise with SHA-256.
func hashLike(example string, content io.Reader, size int64) (string, error) {
	digest := sha256.New()
	if len(example) == 2*sha1.Size {
		digest = sha1.New()
		_, _ = fmt.Fprintf(digest, "blob %d\x00", size)
	}
	_, err := io.Copy(digest, content)
	return hex.EncodeToString(digest.Sum(nil)), err
}

package media

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"syscall"
)

func (l *Loader) allowFolder(folder string) error {
	if folder == "" {
		return nil
	}
	given, err := filepath.Abs(folder)
	if err != nil {
		return err
	}
	resolved, err := filepath.EvalSymlinks(given)
	if err != nil {
		return err
	}
	root, err := os.OpenRoot(resolved)
	if err != nil {
		return err
	}
	l.folders = []string{given, resolved}
	return root.Close()
}

func (l *Loader) readFile(ctx context.Context, u *url.URL) ([]byte, error) {
	switch {
	case len(l.folders) == 0:
		return nil, errors.New("a file: URL needs --allowed-local-media-path. Send the image as a data URL")
	case u.Host != "" && u.Host != "localhost" || !filepath.IsAbs(u.Path):
		return nil, errors.New("a file: URL must have an absolute path, as in file:///data/cat.png")
	}
	for _, folder := range l.folders {
		if name, err := filepath.Rel(folder, u.Path); err == nil && filepath.IsLocal(name) {
			data, err := readUnder(ctx, folder, name)
			if failure, ok := errors.AsType[*fs.PathError](err); ok {
				err = fmt.Errorf("its file cannot be read under --allowed-local-media-path: %w", failure.Err)
			}
			return data, err
		}
	}
	return nil, errors.New("its file is not under --allowed-local-media-path")
}

// readUnder reads a regular file through a root, which no link can leave.
func readUnder(ctx context.Context, folder, name string) ([]byte, error) {
	root, err := os.OpenRoot(folder)
	if err != nil {
		return nil, err
	}
	defer func() { _ = root.Close() }()
	// Merely opening a device can have an effect, so the check comes first.
	info, err := root.Stat(name)
	switch {
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular():
		return nil, errors.New("its URL does not name a regular file")
	case info.Size() > MaxBytes:
		return nil, errTooManyBytes
	}
	// If a pipe has taken the file's place since, opening it must not wait for a writer.
	file, err := root.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	if err := hold(ctx, int(info.Size())); err != nil {
		return nil, err
	}
	data := make([]byte, info.Size())
	// A pipe has no offsets, so this fails on one too.
	_, err = io.ReadFull(io.NewSectionReader(file, 0, info.Size()), data)
	return data, err
}

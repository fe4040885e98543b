package hub

import (
	"context"
	"os"
	"path/filepath"
	"time"

	"github.com/gofrs/flock"
)

const lockPoll = 100 * time.Millisecond

type lockMode bool

const (
	exclusive lockMode = false
	shared    lockMode = true
)

func newLock(path string) (*flock.Flock, error) {
	return flock.New(path, flock.SetPermissions(0o666)), os.MkdirAll(filepath.Dir(path), 0o777)
}

// lock takes the lock at path. If it must wait, it logs message and attrs.
func (r *repository) lock(ctx context.Context, path string, mode lockMode, message string, attrs ...any) (*flock.Flock, error) {
	lock, err := newLock(path)
	if err != nil {
		return nil, err
	}
	try, wait := lock.TryLock, lock.TryLockContext
	if mode == shared {
		try, wait = lock.TryRLock, lock.TryRLockContext
	}
	locked, err := try()
	if err == nil && !locked {
		r.logger.Info(message, append(attrs, "lock", path)...)
		_, err = wait(ctx, lockPoll)
	}
	return lock, err
}

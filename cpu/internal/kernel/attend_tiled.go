//go:build amd64 || arm64

package kernel

// attendTiles is the assembly of Attend. A product covers up to rows rows and panels panels,
// whose gaps count bytes.
type attendTiles struct {
	rows, panels int
	keys         func(out *float32, outGap int, x *float32, xStride, rows int, w *float32, wGap, panels, k int)
	values       func(out *float32, outGap int, x *float32, xStride, rows int, w *float32, wGap, panels, k int, factors, ahead *float32, aheadStride int)
	softmax      func(x *float32, n int, peaks, totals, factors *float32)
}

func (a *tiled) Attend(q Queries, span Span, scratch []float32) {
	t, keys, values := &a.attend, &span.Keys, &span.Values
	keys.first(keys.Rows)
	values.Columns(0, keys.Cols).first(keys.Rows)
	// These are the elements in a panel of queries, and in one of scores.
	size, length := keys.Cols*PanelCols, keys.Rows*PanelCols
	for panel, all := 0, len(q.Peaks)/PanelCols; panel < all; panel += t.panels {
		n := min(t.panels, all-panel)
		queries, sums, totals := q.Panels[panel*size:][:n*size], q.Sums[panel*size:][:n*size], q.Totals[panel*PanelCols:][:n*PanelCols]
		scores, factors := scratch[:n*length], scratch[n*length:][:n*PanelCols]
		for row := 0; row < keys.Rows; row += t.rows {
			t.keys(&scores[row*PanelCols], 4*length, &keys.Data[row*keys.Stride], keys.Stride, min(t.rows, keys.Rows-row),
				&queries[0], 4*size, n, keys.Cols)
		}
		for i := range n {
			t.softmax(&scores[i*length], keys.Rows, &q.Peaks[(panel+i)*PanelCols], &totals[i*PanelCols], &factors[i*PanelCols])
		}
		addValues := func(count int) {
			for i, row := 0, 0; row < keys.Cols; i, row = i+1, row+t.rows {
				// A product covers at most half of a cache line of each row, so two take turns.
				ahead, stride := &scores[0], 0
				if next := span.Ahead[i%2]; row < len(next) {
					ahead, stride = &next[row], keys.Stride
				}
				t.values(&sums[row*PanelCols], 4*size, &values.Data[row], values.Stride, min(t.rows, keys.Cols-row),
					&scores[0], 4*length, n, count, &factors[0], ahead, stride)
			}
		}
		addValues(keys.Rows)
		if span.Last {
			for i, total := range totals {
				factors[i] = 1 / total
			}
			addValues(0)
		}
	}
}

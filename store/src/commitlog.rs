//! The mapped segments, as the writer, the flusher and readers share them.

use std::collections::VecDeque;
use std::fs::File;
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, RwLock};
use uuid::Uuid;

use crate::error::while_trying;
use crate::format::Salt;
use crate::image::LogHead;
use crate::mapping::{Appender, LogMap};
use crate::segment::{LogDir, SegmentFile};
use crate::watermark::Watermark;
use crate::{Disk, Position, Result};

pub(crate) struct Segment {
    pub file: SegmentFile,
    pub map: Arc<LogMap>,
}

/// The last segment, with the means to add to it.
pub(crate) struct OpenSegment {
    pub segment: Arc<Segment>,
    pub file: Arc<File>,
    pub appender: Appender,
}

pub(crate) type SharedHead = Arc<RwLock<Arc<LogHead>>>;

pub(crate) struct CommitLog {
    pub store_id: Uuid,
    pub salt: Salt,
    pub disk: Arc<dyn Disk>,
    /// Set once anything has been copied into this log.
    pub watermark: OnceLock<Watermark>,
    head: SharedHead,
    /// Never empty, once it is open.
    segments: RwLock<Vec<Arc<Segment>>>,
    /// The segments that may still need a sync, oldest first. No other holds a descriptor.
    unsynced: Mutex<VecDeque<(Arc<Segment>, Arc<File>)>>,
}

impl CommitLog {
    pub(crate) fn new(store_id: Uuid, disk: Arc<dyn Disk>, head: SharedHead) -> Self {
        Self {
            store_id,
            salt: Salt::of(store_id),
            disk,
            watermark: OnceLock::new(),
            head,
            segments: RwLock::default(),
            unsynced: Mutex::default(),
        }
    }

    fn map(&self, segment: SegmentFile, file: &File, end: Position) -> Result<(Arc<Segment>, Appender)> {
        let filled = (end - segment.header.base) as usize;
        let (map, appender) = LogMap::open(file, filled).map_err(while_trying("map", &segment.path))?;
        let segment = Arc::new(Segment { file: segment, map });
        self.segments.write().push(Arc::clone(&segment));
        Ok((segment, appender))
    }

    pub(crate) fn add_sealed(&self, segment: SegmentFile) -> Result<()> {
        let (file, end) = (segment.open()?, segment.header.end());
        self.map(segment, &file, end).map(drop)
    }

    /// Adds the segment that is to be appended to, from `end` on.
    pub(crate) fn add_last(&self, segment: SegmentFile, file: File, end: Position) -> Result<OpenSegment> {
        let ((segment, appender), file) = (self.map(segment, &file, end)?, Arc::new(file));
        self.unsynced.lock().push_back((Arc::clone(&segment), Arc::clone(&file)));
        Ok(OpenSegment { segment, file, appender })
    }

    pub(crate) fn head(&self) -> Arc<LogHead> {
        Arc::clone(&self.head.read())
    }

    pub(crate) fn segments(&self) -> Vec<Arc<Segment>> {
        self.segments.read().clone()
    }

    /// Deletes the segments before `start`, which must be durable. One that is being read stays mapped until that ends.
    pub(crate) fn remove_before(&self, dir: &LogDir, start: Position) -> Result<()> {
        for segment in self.segments().into_iter().take_while(|segment| segment.file.header.end() <= start) {
            dir.remove(&*self.disk, segment.file.header.base)?;
            self.segments.write().remove(0);
        }
        Ok(())
    }

    /// The segment that holds `position`, or the nearest one.
    pub(crate) fn segment_at(&self, position: Position) -> Arc<Segment> {
        let segments = self.segments.read();
        let after = segments.partition_point(|segment| segment.file.header.base <= position);
        Arc::clone(&segments[after.saturating_sub(1)])
    }

    /// Makes everything below `end` durable. It must all have been written. Only one thread may call this.
    pub(crate) fn sync(&self, end: Position) -> Result<()> {
        let due: Vec<_> =
            self.unsynced.lock().iter().filter(|(s, _)| s.file.header.base < end).cloned().collect();
        for (segment, file) in due {
            let path = &segment.file.path;
            segment
                .map
                .prepare_sync()
                .and_then(|()| self.disk.sync(path, &file))
                .map_err(while_trying("sync", path))?;
            if segment.file.header.end() < end {
                self.unsynced.lock().pop_front();
            }
        }
        self.watermark.get().into_iter().for_each(|watermark| watermark.raise(&*self.disk, end));
        Ok(())
    }
}

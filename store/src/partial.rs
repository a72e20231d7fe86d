//! A mark that this log is an unfinished copy. Nothing in such a log can say that more should follow, and a broker
//! that took it for whole would have its peer give up the rest.

use std::fs::File;
use std::path::{Path, PathBuf};

use crate::error::while_trying;
use crate::recovery::remove_durably;
use crate::{Machine, Options, Result, Store, Writer};

fn path_in(data_dir: &Path) -> PathBuf {
    data_dir.join("partial")
}

pub(crate) fn is_marked(options: &Options) -> bool {
    path_in(&options.dir).exists()
}

pub(crate) fn mark(Options { dir, disk, .. }: &Options) -> Result<()> {
    let path = path_in(dir);
    let create = || disk.sync(&path, &File::create(&path)?).and_then(|()| disk.sync_dir(dir));
    create().map_err(while_trying("create", &path))
}

impl<M: Machine> Store<M> {
    pub fn is_partial(&self) -> bool {
        is_marked(&self.options)
    }
}

impl<M: Machine> Writer<M> {
    /// The change is durable when this returns.
    pub fn set_partial(&mut self, is_partial: bool) -> Result<()> {
        match (is_marked(&self.options), is_partial) {
            (false, true) => mark(&self.options),
            (true, false) => {
                let Options { dir, disk, .. } = &self.options;
                self.confirmer.flush().and_then(|()| remove_durably(&**disk, dir, &path_in(dir)))?;
                crate::superseded::discard(&self.options);
                Ok(())
            }
            _ => Ok(()),
        }
    }
}
